//! The macros that turn a list of options into a struct, with its flags, its JSON and its merging.

/// A struct of options. An option is absent while it has its default value, and is then not serialised.
macro_rules! options {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($(#[doc = $doc:literal])* $(#[arg $arg:tt])? $(#[command $command:tt])? pub $field:ident: $type:ty,)*
        }
    ) => {
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[cfg_attr(feature = "flags", derive(clap::Args))]
        #[serde(default)]
        $(#[$attribute])*
        pub struct $name {
            $(
                $(#[doc = $doc])*
                $(#[cfg_attr(feature = "flags", arg $arg)])?
                $(#[cfg_attr(feature = "flags", command $command)])?
                #[serde(skip_serializing_if = "crate::is_default")]
                pub $field: $type,
            )*
        }

        impl $name {
            pub const FIELDS: &[&str] = &[$(stringify!($field)),*];

            /// The names of the options that are given.
            pub fn given(&self) -> impl Iterator<Item = &'static str> + use<> {
                [$((!crate::is_default(&self.$field)).then_some(stringify!($field))),*].into_iter().flatten()
            }

            /// Makes the named option absent. Returns whether there is such an option.
            pub fn unset(&mut self, field: &str) -> bool {
                match field {
                    $(stringify!($field) => self.$field = Default::default(),)*
                    _ => return false,
                }
                true
            }

            /// Fills in each absent option from `base`.
            pub fn or(self, base: Self) -> Self {
                Self { $($field: if crate::is_default(&self.$field) { base.$field } else { self.$field }),* }
            }
        }
    };
}

/// Two structs of options, of which the first also has every field of the second.
macro_rules! job_request {
    (
        $(#[$attribute:meta])* pub struct JobRequest { $($own:tt)* }
        $(#[$task_attribute:meta])* pub struct TaskOptions { $($(#$field_attribute:tt)* pub $field:ident: $type:ty,)* }
    ) => {
        options! {
            $(#[$attribute])*
            #[serde(deny_unknown_fields)]
            pub struct JobRequest { $($own)* $($(#$field_attribute)* pub $field: $type,)* }
        }
        options! {
            $(#[$task_attribute])*
            pub struct TaskOptions { $($(#$field_attribute)* pub $field: $type,)* }
        }

        impl JobRequest {
            pub fn task_options(&self) -> TaskOptions {
                TaskOptions { $($field: self.$field.clone()),* }
            }
        }

        impl From<TaskOptions> for JobRequest {
            fn from(options: TaskOptions) -> Self {
                Self { $($field: options.$field,)* ..Self::default() }
            }
        }
    };
}
