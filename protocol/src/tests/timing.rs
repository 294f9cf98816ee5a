//! The definitions of TTFT, ITL, TPOT and outcome.

use std::time::Duration;

use super::*;

/// Feeds each event at its time in ms, then ends the body a millisecond later.
fn record(endpoint: Endpoint, n: usize, events: &[(u64, &str)]) -> Record {
    let request = parse(
        endpoint,
        &format!(r#"{{"prompt": "a", "messages": [{{}}], "stream": true, "n": {n}}}"#),
    )
    .unwrap();
    let start = Instant::now();
    let mut reader = Reader::new(
        &plan(&request, Engine::Vllm).unwrap().call(0),
        start,
        ReplyLimits {
            event_bytes: 200,
            reply_bytes: 200,
        },
    );

    let at = |millis| start + Duration::from_millis(millis);
    let end = at(events.last().unwrap().0 + 1);
    let fed = events.iter().try_for_each(|(millis, event)| {
        reader.feed(format!("{event}\n\n").as_bytes(), at(*millis), |_| Ok(()))
    });
    let mut record = Record::default();
    if let Err(error) = fed.and_then(|()| reader.end(end, |_| Ok(()))) {
        record.fail(&error);
    }
    reader.write_to(&mut record, end);
    record
}

#[test]
fn only_events_with_tokens_are_timed_and_usage_does_the_counting() {
    let record = record(
        Endpoint::Chat,
        1,
        &[
            (1, ": prefill"),
            (
                5,
                r#"data: {"choices": [{"delta": {"role": "assistant", "content": "", "tool_calls": []}}]}"#,
            ),
            (9, r#"data: {"choices": [{"delta": {"content": ""}}]}"#),
            (
                50,
                r#"data: {"choices": [{"delta": {"reasoning_content": "hm"}}]}"#,
            ),
            (
                60,
                r#"data: {"choices": [{"delta": {"content": "three tokens here"}}]}"#,
            ),
            (
                90,
                r#"data: {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}"#,
            ),
            (
                95,
                r#"data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}"#,
            ),
            (
                96,
                r#"data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}"#,
            ),
            (97, "data: [DONE]"),
        ],
    );

    assert_eq!(record.ttft_ms, Some(50.0));
    assert_eq!(record.tpot_ms, Some(10.0));
    assert_eq!(record.e2e_ms, Some(97.0));
    assert_eq!(record.gaps_ms, vec![10.0, 30.0]);
    assert_eq!(record.outcome, Outcome::Ok);
    assert_eq!(record.prompt_tokens, Some(9));
    assert_eq!(record.output_tokens, Some(5));
    assert_eq!(record.cached_tokens, None);
}

#[test]
fn empty_completion_text_is_a_token_unless_it_finishes() {
    let record = record(
        Endpoint::Completions,
        1,
        &[
            (20, r#"data: {"choices": [{"text": ""}]}"#),
            (30, r#"data: {"choices": [{"text": "é"}]}"#),
            (
                45,
                r#"data: {"choices": [{"text": "", "finish_reason": "length"}]}"#,
            ),
        ],
    );

    assert_eq!(record.ttft_ms, Some(20.0));
    assert_eq!(record.gaps_ms, vec![10.0]);
    assert_eq!(record.outcome, Outcome::Ok);
    assert_eq!((record.output_tokens, record.tpot_ms), (None, None));
}

/// A chat reply of 32 tokens, one made every 10 ms from 50 ms on. `show` says what is sent as each is.
fn paced(usage_details: &str, show: impl Fn(u64) -> Option<String>) -> Record {
    let delta =
        |content| format!(r#"data: {{"choices": [{{"delta": {{"content": "{content}"}}}}]}}"#);
    let opener = r#"data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}"#;
    let mut events = vec![(1, opener.to_owned())];
    events.extend((0..32).filter_map(|token| Some((50 + 10 * token, delta(show(token)?)))));
    let usage = format!(r#""usage": {{"completion_tokens": 32{usage_details}}}"#);
    events.push((
        360,
        r#"data: {"choices": [{"delta": {}, "finish_reason": "length"}]}"#.to_owned(),
    ));
    events.push((360, format!(r#"data: {{"choices": [], {usage}}}"#)));
    record(
        Endpoint::Chat,
        1,
        &events
            .iter()
            .map(|(at, event)| (*at, event.as_str()))
            .collect::<Vec<_>>(),
    )
}

#[test]
fn tokens_with_empty_content_are_timed_wherever_they_fall() {
    for shown in [0..8, 12..20, 24..32, 0..0] {
        let record = paced("", |token| {
            Some(if shown.contains(&token) { " word" } else { "" }.to_owned())
        });
        assert_eq!(record.ttft_ms, Some(50.0), "{shown:?}");
        assert_eq!(record.tpot_ms, Some(10.0), "{shown:?}");
        assert_eq!(record.gaps_ms, vec![10.0; 31]);
        assert_eq!(record.tokens_without_event, None);
    }
}

#[test]
fn tokens_that_share_an_event_or_have_none_give_the_true_tpot_or_none() {
    let tpot = |details, show: &dyn Fn(u64) -> usize| {
        let text = |token| Some(" word".repeat(show(token))).filter(|text| !text.is_empty());
        paced(details, text).tpot_ms.map(f64::round)
    };
    assert_eq!(
        tpot("", &|token| if token % 4 == 3 { 4 } else { 0 }),
        Some(10.0),
        "four to an event"
    );

    let speculated = |token| match token {
        0 => 1,
        31 => 3,
        _ => 4 * usize::from(token % 4 == 0),
    };
    assert_eq!(tpot("", &speculated), Some(10.0));

    let reasoning = r#", "completion_tokens_details": {"reasoning_tokens": 24}"#;
    let only_the_last = |token| usize::from(token >= 24);
    assert_eq!(tpot(reasoning, &only_the_last), Some(10.0), "counted apart");
    assert_eq!(
        tpot("", &|token| usize::from(token < 8)),
        Some(10.0),
        "the finish reason waits for them"
    );
    assert_eq!(tpot("", &only_the_last), None);
    assert_eq!(tpot("", &|token| usize::from(token >= 8)), None);
}

#[test]
fn interleaved_samples_do_not_shorten_each_others_gaps() {
    let record = record(
        Endpoint::Completions,
        2,
        &[
            (10, r#"data: {"choices": [{"index": 0, "text": "a"}]}"#),
            (11, r#"data: {"choices": [{"index": 1, "text": "a"}]}"#),
            (
                30,
                r#"data: {"choices": [{"index": 0, "text": "a", "finish_reason": "length"}]}"#,
            ),
            (
                31,
                r#"data: {"choices": [{"index": 1, "text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 4}}"#,
            ),
        ],
    );
    assert_eq!(record.gaps_ms, vec![20.0, 20.0]);
    assert_eq!(record.tpot_ms, Some(20.0));
}

#[test]
fn a_stream_that_does_not_finish_is_never_ok() {
    let huge = format!("data: {}", " ".repeat(200));
    for (last, outcome) in [
        ("data: [DONE]", Outcome::Truncated),
        (r#"data: {"choices": [{"te"#, Outcome::Truncated),
        (
            r#"data: {"error": {"message": "out of memory"}}"#,
            Outcome::Error,
        ),
        (
            r#"error: {"code": 500, "message": "no slot"}"#,
            Outcome::Error,
        ),
        (
            r#"data: {"choices": [{"text": "", "finish_reason": "abort"}]}"#,
            Outcome::Error,
        ),
        (
            r#"data: {"error": {"message": "an engine's word is no kind", "code": "cancelled"}}"#,
            Outcome::Error,
        ),
        (&huge, Outcome::Error),
    ] {
        assert_eq!(
            record(
                Endpoint::Completions,
                1,
                &[(1, r#"data: {"choices": [{"text": "a"}]}"#), (2, last)]
            )
            .outcome,
            outcome,
            "{last}"
        );
    }
}

#[test]
fn the_first_answer_follows_any_reasoning_however_an_engine_shows_it() {
    let text = |text: &str| format!(r#"{{"content": "{text}"}}"#);
    let thought = || r#"{"reasoning_content": "Hm"}"#.to_owned();
    let call = r#"{"tool_calls": [{"index": 0}]}"#.to_owned();
    for (deltas, expected) in [
        (vec![text(r"\n"), text("Yes")], Some(10.0)),
        (vec![thought(), text(r"\n\n"), text("Yes")], Some(30.0)),
        (vec![thought(), call], Some(20.0)),
        (
            vec![text("<think>"), text("Hm"), text("</think>"), text("Yes")],
            Some(40.0),
        ),
        (
            vec![text("Hm"), text("</think>Yes"), text("</think>")],
            Some(20.0),
        ),
        (vec![text("Type"), text("<think>")], Some(10.0)),
        (vec![thought(), thought()], None),
    ] {
        let event = |delta: &String| format!(r#"data: {{"choices": [{{"delta": {delta}}}]}}"#);
        let events: Vec<_> = deltas.iter().map(event).collect();
        let timed: Vec<_> = (10..)
            .step_by(10)
            .zip(events.iter().map(String::as_str))
            .collect();
        let record = record(Endpoint::Chat, 1, &timed);
        assert_eq!(record.ttft_ms, Some(10.0));
        assert_eq!(record.first_answer_ms, expected, "{deltas:?}");
    }

    for (endpoint, thought, answer) in [
        (
            Endpoint::Messages,
            r#"data: {"type": "content_block_delta", "delta": {"thinking": "Hm"}}"#,
            r#"data: {"type": "content_block_delta", "delta": {"partial_json": "{"}}"#,
        ),
        (
            Endpoint::Responses,
            r#"data: {"type": "response.reasoning_text.delta", "delta": "Hm"}"#,
            r#"data: {"type": "response.output_text.delta", "delta": "Yes"}"#,
        ),
    ] {
        let record = record(endpoint, 1, &[(10, thought), (20, answer)]);
        assert_eq!(record.first_answer_ms, Some(20.0), "{endpoint:?}");
    }
}
