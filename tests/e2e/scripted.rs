//! An engine whose replies a test writes out, for faults that the simulator does not have.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use serde_json::json;

pub(crate) struct Asked {
    /// The request line and the headers.
    pub(crate) head: String,
    pub(crate) body: String,
    stream: TcpStream,
}

impl Asked {
    pub(crate) fn answer(&mut self, status: u16, body: impl ToString) {
        let body = body.to_string();
        self.begin(status, "application/json", Some(body.len()));
        self.write(body);
    }

    /// With no `length`, the reply ends when the script does.
    pub(crate) fn begin(&mut self, status: u16, content_type: &str, length: Option<usize>) {
        let length = length.map_or(String::new(), |bytes| {
            format!("content-length: {bytes}\r\n")
        });
        self.write(format!(
            "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: {content_type}\r\n{length}\r\n"
        ));
    }

    pub(crate) fn write(&mut self, bytes: impl AsRef<[u8]>) {
        let _ = self.stream.write_all(bytes.as_ref());
    }

    fn read(stream: TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream.try_clone().ok()?);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            reader
                .read_line(&mut head)
                .ok()
                .filter(|&count| count > 0)?;
        }
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "));
        let mut body = String::new();
        let length = length.unwrap_or("0").parse().ok()?;
        reader.take(length).read_to_string(&mut body).ok()?;
        Some(Self { head, body, stream })
    }
}

/// Returns its URL. It lists the model `sim`, and `script` answers every POST.
pub(crate) fn scripted(script: impl Fn(&mut Asked) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let script = Arc::new(script);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let script = script.clone();
            std::thread::spawn(move || match Asked::read(stream) {
                Some(mut asked) if asked.head.starts_with("POST") => script(&mut asked),
                Some(mut asked) => asked.answer(200, json!({"data": [{"id": "sim"}]})),
                None => {}
            });
        }
    });
    url
}
