//! Answers that are known to be the same, or to differ by a known amount.

use serde_json::{Value, json};

use crate::harness::*;

fn backends(engines: &[(&str, &Server)]) -> String {
    engines
        .iter()
        .map(|(name, engine)| format!(" --backend {name}={}", engine.url))
        .collect()
}

fn verify(place: &Place, arguments: &str, status: i32) -> (Value, String) {
    let _ = std::fs::remove_dir_all(place.path("out"));
    let printed = unwrapped(&place.run(&format!("verify --out out {arguments}"), status));
    (place.json("out/summary.json")["fidelity"].take(), printed)
}

/// The mean KL divergence of the simulator's distortion, over every choice of its eight signs.
fn true_kl(distortion: f64) -> f64 {
    let p: Vec<_> = (0..8)
        .map(|rank| 0.5f64.powi(rank + 1) / (1.0 - 0.5f64.powi(8)))
        .collect();
    let kl = |signs: u32| {
        let shift = |rank: usize| {
            if signs >> rank & 1 == 0 {
                distortion
            } else {
                -distortion
            }
        };
        let mean =
            |of: &dyn Fn(f64) -> f64| (0..8).map(|rank| p[rank] * of(shift(rank))).sum::<f64>();
        mean(&f64::exp).ln() - mean(&|shift| shift)
    };
    (0..256).map(kl).sum::<f64>() / 256.0
}

#[test]
fn each_distortion_gets_its_true_divergence_and_its_grade() {
    let engines = [0.0, 0.1, 0.3, 1.0].map(|nats| sim(&format!("--distort {nats}")));
    let place = Place::new();
    let all = backends(
        &["a", "b", "c", "d"]
            .into_iter()
            .zip(&engines)
            .collect::<Vec<_>>(),
    );
    let (fidelity, printed) = verify(&place, &format!("{all} --long-context 0 --max-kl 0.1"), 1);
    assert_eq!(
        column(items(&fidelity), "grade"),
        json!(["same", "close", "far"])
    );

    for (entry, nats) in items(&fidelity).iter().zip([0.1, 0.3, 1.0]) {
        assert_near(&entry["kl"], true_kl(nats), 0.1);
        assert!(entry["positions"] == 512, "{entry}");
        assert!(
            number(&entry["kl_interval"][1]) > number(&entry["kl"]),
            "{entry}"
        );
    }

    // At a nat either way, the first token loses where it goes down and the second or third goes up.
    assert_near(&fidelity[2]["top1"], 1.0 - 0.5 * 0.75, 0.1);
    assert!(printed.contains("`d` is not shown"), "{printed}");
    assert!(!printed.contains("`c` is not shown"), "{printed}");
    assert!(printed.contains("on arithmetic"), "{printed}");
    assert_eq!(items(&fidelity[2]["worst"]).len(), 3);

    place.run("report out --out again", 1);
    assert_eq!(
        place.json("again/summary.json"),
        place.json("out/summary.json")
    );
}

#[test]
fn every_dialect_completes_alike_directly_and_through_a_gateway_and_other_templates_are_found() {
    let dialects = [
        "vllm",
        "llama.cpp",
        "llama.cpp-old",
        "sglang",
        "ollama",
        "openai",
        "ai-toolkit",
    ];

    let engines = dialects.map(|dialect| sim(&format!("--dialect {dialect}")));
    let all = backends(&dialects.into_iter().zip(&engines).collect::<Vec<_>>());
    let gateway = Server::start(Place::new(), &format!("serve --listen 127.0.0.1:0 {all}"));
    for target in [all, format!("--gateway {}", gateway.url)] {
        let (fidelity, printed) = verify(
            &Place::new(),
            &format!("{target} --positions 32 --long-context 300"),
            0,
        );
        let grades = json!(["same", "far", "same", "far", "same", "unknown"]);
        assert_eq!(column(items(&fidelity), "grade"), grades, "{fidelity}");

        for entry in &items(&fidelity)[..5] {
            assert_eq!([&entry["kl"], &entry["top1"]], [0.0, 1.0]);
            assert_eq!(entry["under_load"]["grade"], "same");
        }

        // The simulator's own template has a system prompt of three words.
        let lengths = &fidelity[3]["chat"]["other_prompt_length"];
        assert_eq!(number(&lengths[0]) - number(&lengths[1]), 3.0);
        for backend in ["ollama", "llama.cpp-old"] {
            let finding = format!(
                "{backend}'s answers are far from vllm's in chat: it uses another chat template"
            );
            assert!(printed.contains(&finding), "{printed}");
        }
    }
}

#[test]
fn another_template_fails_any_limit_on_a_file_of_chats() {
    let place = Place::new();
    let engines =
        ["llama.cpp", "llama.cpp-old"].map(|dialect| sim(&format!("--dialect {dialect}")));
    place.write(
        "chats.jsonl",
        json!({"messages": user("Hello there")}).to_string(),
    );
    let targets = backends(&[("a", &engines[0]), ("b", &engines[1])]);
    let (_, printed) = verify(
        &place,
        &format!("{targets} --file chats.jsonl --positions 16 --quick --max-kl 100"),
        1,
    );
    assert!(
        printed.contains("in chat, it uses another chat template"),
        "{printed}"
    );
    assert!(!printed.contains("the same answers"), "{printed}");
}

#[test]
fn drafted_tokens_dropped_spaces_and_thinking_change_no_grade_on_either_side() {
    let sound = sim("");
    for options in [
        "--dialect llama.cpp --fault drafted-logprobs",
        "--dialect sglang --fault dropped-spaces",
        "--think 500",
    ] {
        let odd = sim(options);
        for order in [[("a", &sound), ("b", &odd)], [("b", &odd), ("a", &sound)]] {
            let arguments = backends(&order) + " --positions 48 --long-context 0 --max-kl 0.0001";
            let (fidelity, _) = verify(&Place::new(), &arguments, 0);
            let entry = &fidelity[0];
            assert_eq!(
                [&entry["top1"], &entry["positions"]],
                [1.0, 48.0],
                "{options}"
            );
            assert_eq!(
                [
                    &entry["tools"]["compared"],
                    &entry["tools"]["backend"]["valid"]
                ],
                [6, 6],
                "{options}"
            );
        }
    }
}

#[test]
fn the_grade_is_the_worst_parts_and_the_headline_names_that_part() {
    let sound = sim("");
    for (options, part, finding) in [
        (
            "--distort 2 --distort-from 1000",
            "long_context",
            "in a long context: ",
        ),
        (
            "--fault unparsed-call",
            "tools",
            "in tool calls: 0 of 6 calls were parsed and valid",
        ),
        (
            "--fault empty-output",
            "completions",
            "in completions: it gave no text",
        ),
    ] {
        let faulty = sim(options);
        let arguments = backends(&[("a", &sound), ("b", &faulty)]) + " --positions 32 --max-kl 0.1";
        let (fidelity, printed) = verify(&Place::new(), &arguments, 1);
        assert_eq!([&fidelity[0]["grade"], &fidelity[0]["part"]], ["far", part]);
        assert!(
            printed.contains(&format!("b's answers are far from a's {finding}")),
            "{printed}"
        );
        assert!(!printed.contains("the same answers"), "{printed}");
        assert_eq!(fidelity[0]["json_schema"]["backend"]["valid"], 4);
        assert_eq!(fidelity[0]["embeddings"]["cosine_min"], 1.0);
        assert_eq!(
            printed.contains("calls left in the text 0 of 6 6 of 6"),
            part == "tools"
        );
    }
}

#[test]
fn what_an_engine_refuses_is_named_and_one_that_dies_midway_is_not_passed() {
    let place = Place::new();
    let engines = ["", "--refuses tools", "--crash-after 20"].map(sim);
    let targets = backends(&[("a", &engines[0]), ("b", &engines[1]), ("c", &engines[2])]);
    let (fidelity, printed) = verify(&place, &(targets + " --positions 32 --long-context 0"), 0);
    assert_eq!(
        column(items(&fidelity), "grade"),
        json!(["same", "unknown"])
    );
    assert!(
        printed.contains("They were not compared in tool calls"),
        "{printed}"
    );
}

#[test]
fn a_saved_baseline_stands_in_for_an_engine_and_holds_only_the_prompts_that_were_given() {
    let place = Place::new();
    let address = unused_address();
    place.write("mine.txt", "a secret plan\nanother secret plan");
    let engine = |options| {
        format!(
            "[backends.a]\nurl = '{address}'\ncommand = 'exec {BINARY} sim --listen {address} --ttft 0s --itl 0s {options}'"
        )
    };
    place.write("c.toml", engine("")).run(
        "verify -c c.toml --file mine.txt --positions 64 --out saved",
        0,
    );
    assert!(place.read("saved/answers.jsonl").contains("secret"));

    let (fidelity, _) = verify(
        place.write("c.toml", engine("--distort 1")),
        "-c c.toml --reference saved",
        0,
    );
    assert_eq!(
        [
            &fidelity[0]["baseline"],
            &fidelity[0]["grade"],
            &fidelity[0]["positions"]
        ],
        [&json!("a@reference"), &json!("far"), &json!(64)]
    );

    assert!(
        place
            .run("verify -c c.toml --reference mine.txt", 2)
            .contains("no baseline's answers")
    );
}

#[test]
fn a_faster_engine_with_other_answers_keeps_its_verdict_says_its_price_and_gets_no_star() {
    let slow = sim("--ttft 300ms");
    let fast = sim("--ttft 40ms --distort 1");
    let place = Place::new();
    place.write("mine.txt", "a secret plan");
    let flags = "--file mine.txt --rounds 4 --requests 2 --warmup 0 --output-tokens 2 --positions 48 --out out";
    let printed = unwrapped(&place.run(
        &format!(
            "bench {flags} {}",
            backends(&[("f16", &slow), ("q2", &fast)])
        ),
        0,
    ));

    let summary = place.json("out/summary.json");
    assert_eq!(summary["comparisons"][0]["verdict"], "better");
    assert_eq!(warnings_on_work(&summary), vec!["fidelity"]);
    assert!(
        printed.contains("but its answers differ from f16's: "),
        "{printed}"
    );
    assert!(!printed.contains("Greedy"), "{printed}");

    let ranking = &summary["rankings"][0];
    assert_eq!(
        [&ranking["winner"], &ranking["order"]],
        [&Value::Null, &json!(["f16"])]
    );
    assert_eq!(ranking["left_out"][0]["cause"], "far-answers");
    assert!(place.path("out/charts/speed-against-distance.svg").exists());
    assert!(!place.read("out/answers.jsonl").contains("secret"));
}
