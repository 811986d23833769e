//! Reading the files that people write.

pub mod script;
pub mod text_file;
pub mod toml_reader;
