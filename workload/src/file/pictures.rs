//! The images that rows name or hold.

use std::collections::HashSet;
use std::io::Read;
use std::path::PathBuf;

use serde_json::Value;

use super::columns::{Cells, Role};
use crate::own::images::{is_local, media_type, media_type_of_base64};

pub(super) struct Pictures {
    /// The file's, which local paths are relative to.
    pub(super) folder: PathBuf,
    pub(super) checked: HashSet<String>,
}

impl Pictures {
    /// URLs, and local paths that are known to be images.
    pub(super) fn of_row(&mut self, row: &Cells) -> Result<Vec<String>, String> {
        let mut urls = Vec::new();
        for cell in row.all(Role::Images) {
            let value: Value = cell.parse("JSON")?;
            let images = value
                .as_array()
                .map_or(std::slice::from_ref(&value), Vec::as_slice);
            for image in images {
                // The hub keeps an image as its bytes or its path.
                let places = [image, &image["bytes"], &image["url"], &image["path"]];
                let Some(named) = places.into_iter().find_map(Value::as_str) else {
                    return Err(format!(
                        "`{}` must be a path or a URL, or a list of them",
                        cell.name
                    ));
                };
                let named = named.trim();
                if let Some(kind) = media_type_of_base64(named) {
                    urls.push(format!("data:{kind};base64,{named}"));
                } else if !named.is_empty() {
                    self.check(named)?;
                    urls.push(named.to_owned());
                }
            }
        }
        Ok(urls)
    }

    pub(super) fn check_in(&mut self, messages: &[Value]) -> Result<(), String> {
        let parts = messages
            .iter()
            .flat_map(|message| message["content"].as_array().into_iter().flatten());
        parts
            .filter_map(|part| part["image_url"]["url"].as_str())
            .try_for_each(|url| self.check(url))
    }

    /// A dataset from elsewhere must not be able to send any other file of this machine.
    fn check(&mut self, url: &str) -> Result<(), String> {
        if !is_local(url) || !self.checked.insert(url.to_owned()) {
            return Ok(());
        }
        let path = self.folder.join(url);
        let mut head = Vec::new();
        let named = |problem: &dyn std::fmt::Display| {
            format!("the image {:.200}: {problem}", path.display().to_string())
        };
        std::fs::File::open(&path)
            .and_then(|file| file.take(16).read_to_end(&mut head))
            .map_err(|error| named(&error))?;
        media_type(&head)
            .map(drop)
            .ok_or_else(|| named(&"is not a PNG, JPEG, GIF or WebP"))
    }
}
