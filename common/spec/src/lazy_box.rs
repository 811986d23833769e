//! A lazily allocated box, for a large field that is nearly always its default.
//!
//! It takes one word until it is written to, and reads and encodes as the value that it holds.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A type with one shared copy of its default value. [`shared_default!`] implements it.
pub trait SharedDefault: Default + 'static {
    fn shared_default() -> &'static Self;
}

#[macro_export]
macro_rules! shared_default {
    ($type:ty) => {
        impl $crate::lazy_box::SharedDefault for $type {
            fn shared_default() -> &'static Self {
                static DEFAULT: std::sync::LazyLock<$type> = std::sync::LazyLock::new(Default::default);
                &DEFAULT
            }
        }
    };
}

#[derive(Clone, Debug, Default)]
pub struct LazyBox<T>(Option<Box<T>>);

impl<T: Default> LazyBox<T> {
    pub fn into_inner(self) -> T {
        self.0.map(|boxed| *boxed).unwrap_or_default()
    }
}

impl<T: SharedDefault + PartialEq> From<T> for LazyBox<T> {
    fn from(value: T) -> Self {
        Self((value != *T::shared_default()).then(|| value.into()))
    }
}

impl<T: SharedDefault> Deref for LazyBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::shared_default())
    }
}

impl<T: SharedDefault> DerefMut for LazyBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

impl<T: SharedDefault + PartialEq> PartialEq for LazyBox<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(&**self, &**other) || **self == **other
    }
}

impl<T: SharedDefault + Eq> Eq for LazyBox<T> {}

impl<T: SharedDefault + Serialize> Serialize for LazyBox<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: SharedDefault + PartialEq + Deserialize<'de>> Deserialize<'de> for LazyBox<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::from)
    }
}
