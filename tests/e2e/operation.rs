//! Configs, signals, logs and captures.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_bad_config_exits_2_and_names_the_file_and_key() {
    let place = Place::new();
    let fine = backend("a", "127.0.0.1:1");
    for (config, expected) in [
        (
            format!("lisen = 'x'\n{fine}"),
            "c.toml: `lisen`: unknown key",
        ),
        (format!("{fine}weigth = 2"), "`backends.a.weigth`"),
        (format!("listen = '8080'\n{fine}"), "`listen`"),
        (
            format!("[timeouts]\nidle = 'soon'\n{fine}"),
            "`timeouts.idle`",
        ),
        (
            format!("[timeouts]\nidle = '0s'\n{fine}"),
            "`timeouts.idle`",
        ),
        (fine.replace("openai", "tgi"), "`backends.a.engine`"),
        (fine.replace("127.0.0.1:1", "ftp://x"), "`backends.a.url`"),
        (
            fine.replace("127.0.0.1:1", "http://me:hunter2@x"),
            "`backends.a.url`",
        ),
        (
            format!("[models.sim]\nmirror = ['b']\n{fine}"),
            "`models.sim.mirror`",
        ),
        (format!("[models.smi]\n{fine}"), "`models.smi`"),
        (
            format!("[models.sim]\ntokenizer = './gone'\n{fine}"),
            "`models.sim.tokenizer`",
        ),
        (
            format!("[tls]\ncert = 'c.toml'\nkey = 'c.toml'\n{fine}"),
            "`tls`",
        ),
        (
            format!("request_log = 'no/such.jsonl'\n{fine}"),
            "`request_log`",
        ),
        (format!("api_keys = 'hunter2'\n{fine}"), "`api_keys`"),
        (format!("\napi_keys = ['hunter2\n{fine}"), "c.toml:2"),
        (
            "[backends.a]\nengine = 'local'\nweights = 'x'\ndtype = 'q3'".to_owned(),
            "`backends.a.dtype`",
        ),
        (String::new(), "`backends`"),
    ] {
        let output = place
            .write("c.toml", &config)
            .run("serve --check -c c.toml", 2);
        assert!(output.contains("c.toml"), "{config}\n{output}");
        assert!(output.contains(expected), "{config}\n{output}");
        assert!(!output.contains("hunter2"), "{config}\n{output}");
    }
    assert!(place.run("serve -c gone.toml", 2).contains("gone.toml"));
}

#[test]
fn a_config_from_windows_reads_the_same() {
    let text = format!(
        "\u{feff}{}",
        backend("a", "localhost:1")
            .replace("openai", "vLLM")
            .replace('\n', "\r\n")
    );
    for bytes in [
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.into_bytes(),
    ] {
        assert!(
            Place::new()
                .write("c.toml", bytes)
                .run("serve --check -c c.toml", 0)
                .contains("valid, with 1 backend")
        );
    }
}

#[test]
fn every_config_and_profile_that_we_ship_loads() {
    let in_folder = |folder: &str| {
        std::fs::read_dir(repository().join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let files = in_folder("configs")
        .chain(in_folder("configs/profiles"))
        .filter(|path| path.is_file());
    let pages = in_folder("docs")
        .filter(|path| path.is_file())
        .chain([repository().join("README.md")])
        .filter_map(|path| std::fs::read_to_string(path).ok());
    let blocks = |page: String| {
        page.split("```toml\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };

    let texts: Vec<String> = files
        .map(|path| std::fs::read_to_string(path).unwrap())
        .chain(pages.flat_map(blocks))
        .collect();
    assert!(texts.len() >= 10);

    for text in texts {
        let checked = if text.contains("[backends.") {
            paceline_catalog::Config::parse(&text, "config").and_then(|config| config.check())
        } else {
            paceline_bench::Profile::parse(&text, "profile").and_then(|profile| profile.check())
        };
        assert!(checked.is_ok(), "{text}\n{checked:?}");
    }
}

#[tokio::test]
async fn flags_override_the_environment_which_overrides_the_file() {
    let engine = sim("");
    let place = Place::new();
    place.write(
        "c.toml",
        format!(
            "listen = '127.0.0.1:1'\n[limits]\nprompts = 9\n{}",
            backend("a", &unused_address())
        ),
    );

    let mut command = place.command(&format!("serve -c c.toml --backend a={}", engine.url));
    command.envs([
        ("PACELINE_LISTEN", "127.0.0.1:0"),
        ("PACELINE_LIMITS__PROMPTS", "1"),
        ("PACELINE_BACKENDS__A__URL", "127.0.0.1:1"),
    ]);
    let gateway = Server::from_command(place, command);
    assert_eq!(gateway.post(COMPLETIONS, hello()).await.backend(), "a");

    gateway
        .post(COMPLETIONS, json!({"prompt": ["a", "b"]}))
        .await
        .assert_error(400, &["limit of 1"]);
}

#[tokio::test]
async fn a_reload_drops_no_stream_and_a_bad_file_changes_nothing() {
    let old = sim("--itl 10ms");
    let new = sim("");
    let gateway = gateway(&backend("old", &old.url));
    let stream = gateway.open_stream("a", 100).await;
    gateway.place.write("config.toml", "bakends = 1");
    gateway.process.signal(Signal::HUP);
    gateway
        .until_logged("keeping the old config: config.toml: `bakends`", 1)
        .await;
    assert_eq!(gateway.post(COMPLETIONS, hello()).await.backend(), "old");

    gateway.place.write("config.toml", backend("new", &new.url));
    gateway.process.signal(Signal::HUP);
    gateway.until_logged("reloaded", 1).await;
    assert_eq!(gateway.post(COMPLETIONS, hello()).await.backend(), "new");
    assert_eq!(Reply::read(stream).await.chunks().len(), 101);
}

#[tokio::test]
async fn requests_under_way_count_against_a_cap_that_a_reload_lowers() {
    let engine = sim("");
    let capped = |cap: u32| format!("{}max_in_flight = {cap}", backend("a", &engine.url));
    let gateway = gateway(&capped(2));
    let held = [
        gateway.open_stream("!stall", 9).await,
        gateway.open_stream("!stall", 9).await,
    ];
    gateway.place.write("config.toml", capped(1));
    gateway.process.signal(Signal::HUP);
    gateway.until_logged("reloaded", 1).await;

    let waiting = tokio::spawn(Reply::of(gateway.request(COMPLETIONS, &hello())));
    gateway
        .until_metric("paceline_requests_queued", &[], 1.0)
        .await;
    drop(held);
    waiting.await.unwrap().json();
}

#[tokio::test]
async fn sigterm_lets_streams_finish_and_ctrl_c_does_not_wait() {
    let engine = sim("--itl 10ms");
    let mut draining = gateway(&backend("a", &engine.url));
    let stream = draining.open_stream("a", 100).await;
    draining.process.signal(Signal::TERM);
    eventually("it stops listening", async || {
        std::net::TcpStream::connect(draining.address()).err()
    })
    .await;
    assert_eq!(Reply::read(stream).await.chunks().len(), 101);
    assert_eq!(draining.process.exit_code().await, Some(0));

    let mut interrupted = gateway(&backend("a", &engine.url));
    let _endless = interrupted.open_stream("!stall", 9).await;
    interrupted.process.signal(Signal::INT);
    assert_eq!(interrupted.process.exit_code().await, Some(0));
    assert_eq!(
        column(&interrupted.place.lines("log.jsonl"), "outcome"),
        json!(["cancelled"])
    );
}

#[tokio::test]
async fn the_log_rotates_and_keeps_its_newest_files() {
    let engine = sim("");
    let mut gateway = gateway(&format!(
        "[limits]\nlog_bytes = 1\nlog_files = 2\n{}",
        backend("a", &engine.url)
    ));
    for tokens in 1..=5 {
        gateway
            .post(COMPLETIONS, json!({"prompt": "a", "max_tokens": tokens}))
            .await
            .json();
    }

    gateway.process.signal(Signal::TERM);
    gateway.process.exit_code().await;
    let kept = ["", ".1", ".2"].map(|suffix| {
        column(
            &gateway.place.lines(&format!("log.jsonl{suffix}")),
            "output_tokens",
        )
    });
    assert_eq!(kept, [json!([5]), json!([4]), json!([3])]);
    assert!(!gateway.place.path("log.jsonl.3").exists());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_costs_log_lines_and_no_requests() {
    let engine = sim("");
    let place = Place::new();
    std::os::unix::fs::symlink("/dev/full", place.path("log.jsonl")).unwrap();
    let gateway = gateway_in(place, &backend("a", &engine.url));
    for _ in 0..3 {
        assert_eq!(gateway.post(COMPLETIONS, hello()).await.backend(), "a");
    }
    gateway
        .until_metric("paceline_log_lines_dropped_total", &["request_log"], 3.0)
        .await;
}

#[tokio::test]
async fn a_capture_replays_with_its_text_or_with_only_its_lengths() {
    for lengths_only in [false, true] {
        let engine = sim("");
        let target = sim("--prefix-cache");
        let gateway = gateway(&format!(
            "[capture]\npath = 'capture.jsonl'\nlengths_only = {lengths_only}\n{}",
            backend("a", &engine.url)
        ));
        for tail in [1, 2] {
            gateway
                .post(
                    COMPLETIONS,
                    json!({"prompt": ([vec![7; 128], vec![tail; 10]].concat()), "max_tokens": 4}),
                )
                .await
                .json();
        }

        gateway
            .post(CHAT, json!({"messages": user("private words")}))
            .await
            .json();
        gateway
            .post(COMPLETIONS, json!({"prompt": []}))
            .await
            .assert_error(400, &[]);
        eventually("three are captured", async || {
            (gateway.place.lines("capture.jsonl").len() == 3).then_some(())
        })
        .await;
        assert_eq!(
            gateway.place.read("capture.jsonl").contains("private"),
            !lengths_only
        );

        gateway.place.bench(
            "out",
            &format!(
                "--file capture.jsonl --replay 1 --concurrency 1 --rounds 1 --warmup 0 --backend t={}",
                target.url
            ),
        );
        let records = gateway.place.lines("out/requests.jsonl");
        assert_eq!(column(&records, "prompt_tokens"), json!([138, 138, 7]));
        assert_eq!(column(&records, "output_tokens"), json!([4, 4, 40]));
        assert_eq!(records[1]["cached_tokens"], 128);
    }
}

#[test]
fn init_writes_files_that_work_and_never_overwrites_and_completions_know_the_flags() {
    let place = Place::new();
    place.run("init new", 0);
    assert!(
        place
            .run("bench new/profile.toml -c new/paceline.toml --dry-run", 0)
            .contains("second")
    );

    std::fs::remove_file(place.path("new/paceline.toml")).unwrap();
    assert!(
        place
            .run("init new", 2)
            .contains("profile.toml: already exists")
    );
    assert!(!place.path("new/paceline.toml").exists());
    assert!(place.run("completions bash", 0).contains("--turn-every"));
}
