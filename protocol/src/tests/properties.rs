//! Seeded property tests of framing, gathering and merging.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn tokens() -> impl Strategy<Value = Vec<String>> {
    vec("[a-z \"\\\\\n\r{}é€😀]{1,4}", 1..6)
}

fn chat(stream: bool) -> Request {
    parse(
        Endpoint::Chat,
        &json!({"messages": [{}], "stream": stream, "stream_options": {"include_usage": true}})
            .to_string(),
    )
    .unwrap()
}

/// A reply with reasoning, text and two tool calls: as a stream's events, and whole.
fn two_forms(
    reasoning: &[String],
    content: &[String],
    arguments: &[String],
) -> (Vec<Value>, Value) {
    let call = |index: usize, arguments: &str| json!({"id": format!("c{index}"), "type": "function", "function": {"name": "f", "arguments": arguments}});
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    deltas.extend(
        reasoning
            .iter()
            .map(|token| json!({"reasoning": token, "content": null})),
    );
    deltas.extend(content.iter().map(|token| json!({"content": token})));
    for index in 0..2 {
        let mut opening = call(index, "");
        opening["index"] = index.into();
        deltas.push(json!({"tool_calls": [opening]}));
    }

    deltas.extend(arguments.iter().flat_map(|token| {
        [1, 0].map(
            |index| json!({"tool_calls": [{"index": index, "function": {"arguments": token}}]}),
        )
    }));
    let usage = json!({"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7});
    let mut events: Vec<Value> = deltas
        .into_iter()
        .map(|delta| json!({"choices": [{"index": 0, "delta": delta}]}))
        .collect();
    events.extend([
        json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}),
        json!({"choices": [], "usage": usage}),
    ]);
    let calls = [0, 1].map(|index| call(index, &arguments.concat()));
    let message = json!({"role": "assistant", "content": content.concat(), "reasoning": reasoning.concat(), "tool_calls": calls});
    (
        events,
        json!({"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}], "usage": usage}),
    )
}

fn plainly_framed(events: &[Value]) -> Vec<Vec<u8>> {
    events
        .iter()
        .map(|event| format!("data: {event}\n\n").into())
        .collect()
}

fn through(stream: bool, pieces: Vec<Vec<u8>>) -> String {
    answer(&chat(stream), Engine::Openai, |_| (200, pieces.clone())).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn any_framing_and_any_split_give_the_same_events(
        texts in [tokens(), tokens(), tokens()],
        newline in select(&["\n", "\r\n", "\r"][..]),
        field in select(&["data: ", "data:"][..]),
        cuts in vec(any::<Index>(), 0..200),
    ) {
        let (events, _) = two_forms(&texts[0], &texts[1], &texts[2]);
        let frame = |event: &Value| {
            let lines = format!("{event:#}").lines().map(|line| format!("{field}{line}{newline}")).collect::<String>();
            format!(": comment{newline}id: 1{newline}{lines}{newline}")
        };
        let bytes = (events.iter().map(frame).collect::<String>() + field + "[DONE]").into_bytes();
        let mut ends: Vec<usize> = cuts.iter().map(|cut| cut.index(bytes.len())).chain([0, bytes.len()]).collect();
        ends.sort_unstable();
        let pieces = ends.windows(2).map(|pair| bytes[pair[0]..pair[1]].to_vec()).collect();
        prop_assert_eq!(chunks(&through(true, pieces)), chunks(&through(true, plainly_framed(&events))));
    }

    #[test]
    fn objects_and_ids_are_read_exactly_as_serde_reads_them(
        members in vec(("(\"(a|b|\\\\u0061)\" ?:|a:)", "( ?(1|-0\\.5e3|null|\"[},x]?\"|\\[\\]|\\{\"a\":[1,]\\}|01|tru)\n?)"), 0..4),
        ending in select(&["}", "}", " } ", ",}", "", "}x", "}\u{c}"][..]),
        ids in vec(" ?(0|[1-9][0-9]{0,9}|18446744073709551617|-1|1\\.0|\"1\")\n?", 1..4),
    ) {
        let members: Vec<_> = members.into_iter().map(|(key, value)| key + &value).collect();
        let json = format!(" {{{}{ending}", members.join(", "));
        let text = |parsed: serde_json::Result<Object>| parsed.ok().map(|object| object.to_json());
        prop_assert_eq!(text(Object::parse(&json)), text(serde_json::from_str(&json)));

        let array = format!("[7,{}]", ids.join(","));
        let read = parse(Endpoint::Completions, &format!(r#"{{"prompt":{array}}}"#)).ok().map(|request| request.prompts);
        prop_assert_eq!(read, serde_json::from_str(&array).ok().map(|ids| vec![Prompt::Tokens(ids)]));
    }

    #[test]
    fn events_that_repeat_come_out_as_those_that_do_not(texts in vec(tokens(), 2), is_chat: bool, stream: bool) {
        let request = if is_chat { chat(stream) } else { parse(Endpoint::Completions, &json!({"prompt": "a", "echo": true, "stream": stream}).to_string()).unwrap() };
        let [repeating, changing] = [0, 1].map(|step| {
            let texts = texts.join(&String::new());
            let event = |(number, text): (usize, &String)| {
                let mut choice = if is_chat { json!({"delta": {"role": "assistant", "content": text, "own": 1}}) } else { json!({"text": text}) };
                choice["finish_reason"] = json!((number + 1 == texts.len()).then_some("stop"));
                json!({"id": number * step, "choices": [choice], "extra": text.is_empty()})
            };
            let events: Vec<_> = texts.iter().enumerate().map(event).collect();
            answer(&request, Engine::Openai, |_| (200, plainly_framed(&events))).unwrap()
        });
        prop_assert_eq!(repeating, changing);
    }

    #[test]
    fn a_gathered_stream_equals_the_whole_reply(texts in [tokens(), tokens(), tokens()]) {
        let (events, whole) = two_forms(&texts[0], &texts[1], &texts[2]);
        let pretty = vec![format!("{whole:#}").into_bytes()];
        let expected = json_of(through(false, pretty.clone()));
        prop_assert_eq!(&expected["choices"][0]["message"], &whole["choices"][0]["message"]);
        prop_assert_eq!(&json_of(through(false, plainly_framed(&events))), &expected);
        // And the other way round, and back again.
        prop_assert_eq!(&json_of(through(false, vec![through(true, pretty).into()])), &expected);
    }

    #[test]
    fn expanding_and_merging_keeps_every_choice_and_token(
        prompts in vec(vec(0u32..50_000, 1..5), 1..6),
        n in 1usize..4,
        engine in select(&[Engine::LlamaCpp, Engine::Vllm][..]),
        stream: bool,
    ) {
        let body = json!({"prompt": prompts, "n": n, "seed": 0, "stream": stream, "stream_options": {"include_usage": true}});
        let text = |prompt: &Value, sample: usize| format!("{prompt}#{sample}");
        let out = answer(&parse(Endpoint::Completions, &body.to_string()).unwrap(), engine, |call| {
            let sent = json_of(&call.body);
            let samples = sent["n"].as_u64().unwrap_or(1) as usize;
            let seed = sent["seed"].as_u64().unwrap() as usize;
            let choices = (0..samples).rev().map(|index| json!({"index": index, "text": text(&sent["prompt"], seed + index), "finish_reason": "length"}));
            let usage = json!({"prompt_tokens": sent["prompt"].as_array().unwrap().len(), "completion_tokens": 2 * samples, "prompt_tokens_details": {"cached_tokens": 1}});
            (200, vec![json!({"choices": choices.collect::<Value>(), "usage": usage}).to_string().into()])
        }).unwrap();

        let bodies = if stream { chunks(&out) } else { vec![json_of(out)] };
        let mut choices: Vec<&Value> = bodies.iter().flat_map(|body| body["choices"].as_array().unwrap()).collect();
        choices.sort_by_key(|choice| choice["index"].as_u64());
        prop_assert_eq!(choices.len(), prompts.len() * n);
        for (index, choice) in choices.into_iter().enumerate() {
            prop_assert_eq!((&choice["index"], &choice["text"]), (&json!(index), &json!(text(&json!(prompts[index / n]), index % n))));
        }
        let prompt = prompts.concat().len();
        let output = 2 * n * prompts.len();
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, "prompt_tokens_details": {"cached_tokens": prompts.len()}});
        prop_assert_eq!(&bodies.last().unwrap()["usage"], &usage);
    }
}
