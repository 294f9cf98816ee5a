//! An engine that the bench starts is the one that is measured, and nothing of it is left afterwards.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;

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

const BRIEF: &str = "--rounds 1 --requests 4 --warmup 0 --output-tokens 4 --positions 0";

/// A place whose `c.toml` runs a simulator behind `wrapper`.
fn wrapped(wrapper: &str) -> Place {
    let place = Place::new();
    let address = unused_address();
    let command = wrapper.replace("ENGINE", &format!("{BINARY} sim --listen {address}"));
    let config = format!("[backends.a]\nurl = '{address}'\ncommand = '{command}'");
    place.write("c.toml", config);
    place
}

const WRAPPERS: [&str; 3] = [
    "timeout 600 ENGINE; true",
    "setsid ENGINE; true",
    "(setsid env -i ENGINE &); sleep 600",
];

#[tokio::test]
async fn an_engine_that_leaves_its_process_group_is_measured_and_stopped() {
    let memory_behind = |wrapper: &str| {
        let place = wrapped(wrapper);
        let summary = place.bench("out", &format!("-c c.toml {BRIEF}"));
        assert_eq!(place.processes(), 0, "{wrapper}");
        number(&summary["results"][0]["peak_memory_mib"])
    };
    let alone = memory_behind("exec ENGINE");
    for wrapper in WRAPPERS {
        let memory = memory_behind(wrapper);
        assert!(memory > 0.8 * alone, "{wrapper}: {memory} MiB of {alone}");
    }
}

#[tokio::test]
async fn nothing_outlives_a_kill_at_the_moment_of_the_start() {
    let deaf = r#"trap "" TERM; setsid sleep 600; true"#;
    let mut places = Vec::new();
    for wrapper in WRAPPERS.into_iter().chain([deaf]) {
        let place = wrapped(&format!("kill -9 $(cat bench.pid); {wrapper}"));
        let script = format!("echo $$ > bench.pid; exec {BINARY} bench -c c.toml");
        let mut bench = Command::new("sh");
        bench.args(["-c", &script]).current_dir(place.path(""));
        assert_eq!(bench.output().unwrap().status.code(), None);
        places.push(place);
    }
    for place in places {
        place.until_no_process().await;
    }
}

#[test]
fn behind_docker_the_wrappers_memory_is_not_given_as_the_engines() {
    let place = wrapped("cp /bin/sh docker; ./docker -c \"ENGINE; true\"");
    let printed = place.run(&format!("bench -c c.toml --out out {BRIEF}"), 0);
    assert!(printed.contains("behind `docker`"), "{printed}");
    let result = &place.json("out/summary.json")["results"][0];
    assert!(result["peak_memory_mib"].is_null(), "{result}");
}

#[tokio::test]
async fn under_nohup_a_hangup_ends_nothing() {
    for (wrapper, status) in [
        (["env", "nohup"], 0),
        (["env", "--default-signal=HUP"], 130),
    ] {
        let place = wrapped("touch launched; until [ -e go ]; do sleep 0.05; done; exec ENGINE");
        let mut command = Command::new(wrapper[0]);
        command.args([wrapper[1], BINARY, "bench", "-c", "c.toml"]);
        command.args(BRIEF.split(' ')).current_dir(place.path(""));
        let (mut bench, _) = Process::start(command);

        eventually("the start", async || {
            place.path("launched").exists().then_some(())
        })
        .await;
        bench.signal(Signal::HUP);
        place.write("go", "");
        assert_eq!(bench.exit_code().await, Some(status), "{}", bench.log());
    }
}
