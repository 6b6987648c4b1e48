//! safetensors files, and Hugging Face's folders of them.

pub(crate) mod read;
pub(crate) mod write;
