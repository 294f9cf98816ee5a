//! Whatever is at an engine's address before its `command` runs must not be measured in its place.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use crate::harness::*;

/// A backend whose command never listens, as one that cannot get its port for a while.
fn never_listening(place: &Place, address: &str) {
    let config = format!(
        "[backends.a]\nurl = '{address}'\ncommand = 'touch launched; sleep 60'\nstart_timeout = '30s'"
    );
    place.write("c.toml", config);
}

#[test]
fn an_old_engine_that_is_still_loading_is_refused_whether_it_says_so_or_is_silent() {
    for reply in [Some("HTTP/1.0 503 Loading model\r\n\r\n"), None] {
        let place = Place::new();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        never_listening(&place, &listener.local_addr().unwrap().to_string());
        if let Some(reply) = reply {
            let listener = listener.try_clone().unwrap();
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let _ = stream.read(&mut [0; 1024]);
                    let _ = stream.write_all(reply.as_bytes());
                }
            });
        }

        assert!(
            place
                .run("bench -c c.toml", 1)
                .contains("something already answers")
        );
        assert!(!place.path("launched").exists());
    }
}

#[test]
fn an_old_engine_that_opens_its_port_only_after_our_start_is_refused() {
    let place = Place::new();
    let address = unused_address();
    never_listening(&place, &address);

    let script =
        format!("until [ -e launched ]; do sleep 0.05; done; exec {BINARY} sim --listen {address}");
    let mut old_engine = Command::new("sh");
    old_engine.args(["-c", &script]).current_dir(place.path(""));
    let (old_engine, _) = Process::start(old_engine);

    let printed = unwrapped(&place.run("bench -c c.toml", 1));
    let finding = format!("(process {}) already answers", old_engine.child.id());
    assert!(printed.contains(&finding), "{printed}");
}
