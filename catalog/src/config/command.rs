//! What a backend's `command` runs, and on which port.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::BackendConfig;
use super::address::Address;
use super::vary::with_port;

/// Below the ports that the kernel gives to outgoing connections, which could take one between two starts.
const PORTS: Range<u16> = 10_000..20_000;
const TRIES: usize = 100;

impl BackendConfig {
    /// The program and its arguments, with the port of the backend's URL in place of `{port}`.
    #[doc(hidden)]
    pub fn launch_command(&self) -> Vec<String> {
        let address = self
            .url
            .as_ref()
            .and_then(|url| Address::parse(url, false).ok());
        let port = address.and_then(|address| address.base.port_or_known_default());
        let fill = |word: &String| port.map_or(word.clone(), |port| with_port(word, port));
        self.command.iter().map(fill).collect()
    }

    /// Gives it a URL with a free port, if its `command` has `{port}` and its URL names none.
    /// `name` is its table's.
    #[doc(hidden)]
    pub fn choose_port(&mut self, name: &str) {
        let has_port = |text: &String| with_port(text, 0) != *text;
        let url = self.url.clone();
        let url = url.unwrap_or_else(|| "http://127.0.0.1:{port}".to_owned());
        if has_port(&url) && self.command.iter().any(has_port) {
            let port = port_of(name);
            self.url = Some(with_port(&url, port));
            self.api_base = self.api_base.as_ref().map(|url| with_port(url, port));
            self.has_free_port = true;
        }
    }
}

/// It is the same all through this process, so that a reload moves no engine.
fn port_of(backend: &str) -> u16 {
    static CHOSEN: Mutex<BTreeMap<String, u16>> = Mutex::new(BTreeMap::new());
    let mut chosen = CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&port) = chosen.get(backend) {
        return port;
    }

    let is_free = |port: &u16| {
        !chosen.values().any(|taken| taken == port)
            && TcpListener::bind(("127.0.0.1", *port)).is_ok()
    };
    let mut candidates = std::iter::repeat_with(|| rand::random_range(PORTS)).take(TRIES);
    // If none can be bound, the engine's start will say why.
    let port = candidates.find(is_free).unwrap_or(PORTS.start);
    chosen.insert(backend.to_owned(), port);
    port
}
