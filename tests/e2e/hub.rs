//! Downloads from a stand-in for the Hugging Face hub, and where they are kept.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use crate::harness::*;

const FILE: &str = r#"{"question": "q"}"#;
const WHOLE: &str = "200 OK\r\netag: v1\r\ncontent-length: 17\r\n\r\n{\"question\": \"q\"}";
const BROKEN_OFF: &str = "200 OK\r\netag: v1\r\ncontent-length: 17\r\n\r\n{\"que";
const THE_REST: &str = "206 Partial Content\r\netag: v1\r\ncontent-range: bytes 5-16/17\r\n\
    content-length: 12\r\n\r\nstion\": \"q\"}";
const KEPT_AS: &str = "paceline/datasets/me/set/test.jsonl";
const WAS_READ: &str = "prompts from `question`";

struct Hub {
    url: String,
    /// Ends with the head of each request.
    server: JoinHandle<Vec<String>>,
}

impl Hub {
    /// Gives these replies in turn, each on a connection of its own.
    fn new(replies: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let replies: Vec<String> = replies
            .iter()
            .map(|reply| reply.replacen("\r\n", "\r\nconnection: close\r\n", 1))
            .collect();
        let answer = move |reply: String| {
            let mut stream = listener.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            write!(stream, "HTTP/1.1 {reply}").unwrap();
            head.join("\n")
        };
        let server = thread::spawn(|| replies.into_iter().map(answer).collect());
        Self { url, server }
    }

    /// What a dry run on one of its files prints.
    fn fetch(&self, place: &Place, variables: &[(&str, &str)]) -> String {
        let output = place
            .command(
                "bench --dry-run --backend a=127.0.0.1:1 --file hf://datasets/me/set/test.jsonl",
            )
            .env_clear()
            .env("HOME", place.path("home"))
            .env("HF_ENDPOINT", &self.url)
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        unwrapped(&String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn requests(self) -> Vec<String> {
        self.server.join().unwrap()
    }
}

fn download_in(place: &Place) -> String {
    place.read(&format!("home/.cache/huggingface/{KEPT_AS}"))
}

#[test]
fn a_dataset_is_fetched_once_with_the_saved_token_and_then_taken_from_the_cache() {
    let place = Place::new();
    let hub = Hub::new(&[WHOLE]);
    place.write("home/.cache/huggingface/token", "secret\n");
    for offline in ["0", "1"] {
        let printed = hub.fetch(&place, &[("HF_HUB_OFFLINE", offline)]);
        assert!(printed.contains(WAS_READ), "{printed}");
    }

    let head = &hub.requests()[0];
    assert!(
        head.contains("GET /datasets/me/set/resolve/main/test.jsonl"),
        "{head}"
    );
    assert!(head.contains("Bearer secret"), "{head}");
}

#[test]
fn a_download_outlasts_a_busy_hub_and_goes_on_from_where_it_broke() {
    let place = Place::new();
    let hub = Hub::new(&["503 Busy\r\n\r\n", BROKEN_OFF, THE_REST]);
    let printed = hub.fetch(&place, &[]);
    assert!(printed.contains(WAS_READ), "{printed}");
    assert_eq!(download_in(&place), FILE);
    assert!(hub.requests()[2].contains("range: bytes=5-"));
}

#[test]
fn a_later_run_goes_on_from_what_an_earlier_one_got() {
    let place = Place::new();
    let hub = Hub::new(&[BROKEN_OFF, "404 Not Found\r\n\r\n", THE_REST]);
    assert!(hub.fetch(&place, &[]).contains("404"));
    assert!(hub.fetch(&place, &[]).contains(WAS_READ));
    assert_eq!(download_in(&place), FILE);
}

#[test]
fn a_file_that_changed_meanwhile_or_a_hub_that_ignores_ranges_is_never_spliced() {
    let of_another_version = THE_REST.replace("v1", "v2").replace('q', "z");
    for replies in [
        &[BROKEN_OFF, &of_another_version, WHOLE][..],
        &[BROKEN_OFF, WHOLE],
    ] {
        let place = Place::new();
        Hub::new(replies).fetch(&place, &[]);
        assert_eq!(download_in(&place), FILE);
    }
}

#[test]
fn a_refusal_is_not_retried_and_hints_at_the_token_without_showing_it() {
    let hub = Hub::new(&["401 Unauthorized\r\n\r\n"; 2]);
    let without = hub.fetch(&Place::new(), &[]);
    assert!(without.contains("set HF_TOKEN"), "{without}");
    let with = hub.fetch(&Place::new(), &[("HF_TOKEN", "hf_secret")]);
    assert!(with.contains("has been granted access"), "{with}");
    assert!(!with.contains("hf_secret"), "{with}");
}

#[test]
fn the_cache_is_where_huggingface_hub_has_it() {
    let variables = [
        ("HF_HUB_CACHE", "~/chosen"),
        ("HF_HOME", "$HOME/hf"),
        ("XDG_CACHE_HOME", "xdg"),
    ];
    // Each variable outranks those after it.
    let folders = [
        ("home/chosen", "home/chosen"),
        ("home/hf/hub", "home/hf"),
        ("xdg/huggingface/hub", "xdg/huggingface"),
    ];
    for (first, (shared, own)) in folders.into_iter().enumerate() {
        let variables = &variables[first..];
        let place = Place::new();
        let hub = Hub::new(&[WHOLE]);
        hub.fetch(&place, variables);
        assert_eq!(place.read(&format!("{own}/{KEPT_AS}")), FILE);

        let place = Place::new();
        let repository = format!("{shared}/datasets--me--set");
        place.write(&format!("{repository}/refs/main"), "abc");
        place.write(&format!("{repository}/snapshots/abc/test.jsonl"), FILE);
        let printed = hub.fetch(&place, variables);
        assert!(printed.contains(WAS_READ), "{printed}");
    }
}

#[test]
fn what_an_earlier_release_downloaded_is_still_found() {
    let place = Place::new();
    place.write(&format!("cache/{KEPT_AS}"), FILE);
    let printed = Hub::new(&[]).fetch(&place, &[("HF_HUB_CACHE", "cache/hub")]);
    assert!(printed.contains(WAS_READ), "{printed}");
}
