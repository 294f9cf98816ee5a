//! A model's files, and what can be made of them without running it.

mod files;
mod gguf_file;
mod hub;
mod settings;
mod tokenizer;

pub use files::ModelFiles;
pub use gguf_file::{GgufFile, GgufTensor};
pub use hub::HubFile;
pub use settings::Model;
pub(crate) use settings::{Models, load_models};
pub(crate) use tokenizer::EngineTokenizer;
pub use tokenizer::{LocalTokenizer, Tokenizer, chat_text};
