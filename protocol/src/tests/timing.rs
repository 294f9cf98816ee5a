//! The definitions of TTFT, ITL, TPOT and outcome.

use std::time::Duration;

use super::*;

/// Feeds each event at its time in ms, then ends the body a millisecond later.
fn record(endpoint: Endpoint, n: usize, events: &[(u64, &str)]) -> Record {
    let request =
        parse(endpoint, &format!(r#"{{"prompt": "a", "messages": [{{}}], "stream": true, "n": {n}}}"#))
            .unwrap();
    let start = Instant::now();
    let mut reader = Reader::new(
        &plan(&request, Engine::Vllm).unwrap().call(0),
        start,
        ReplyLimits { event_bytes: 200, reply_bytes: 200 },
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
            (5, r#"data: {"choices": [{"delta": {"role": "assistant", "content": "", "tool_calls": []}}]}"#),
            (50, r#"data: {"choices": [{"delta": {"reasoning_content": "hm"}}]}"#),
            (60, r#"data: {"choices": [{"delta": {"content": "three tokens here"}}]}"#),
            (90, r#"data: {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}"#),
            (95, r#"data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}"#),
            (96, r#"data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}"#),
            (97, "data: [DONE]"),
        ],
    );
    assert_eq!((record.ttft_ms, record.tpot_ms, record.e2e_ms), (Some(50.0), Some(10.0), Some(97.0)));
    assert_eq!((record.gaps_ms, record.outcome), (vec![10.0, 30.0], Outcome::Ok));
    assert_eq!((record.prompt_tokens, record.output_tokens, record.cached_tokens), (Some(9), Some(5), None));
}

#[test]
fn empty_completion_text_is_a_token_unless_it_finishes() {
    let record = record(
        Endpoint::Completions,
        1,
        &[
            (20, r#"data: {"choices": [{"text": ""}]}"#),
            (30, r#"data: {"choices": [{"text": "é"}]}"#),
            (45, r#"data: {"choices": [{"text": "", "finish_reason": "length"}]}"#),
        ],
    );
    assert_eq!((record.ttft_ms, record.gaps_ms, record.outcome), (Some(20.0), vec![10.0], Outcome::Ok));
    assert_eq!((record.output_tokens, record.tpot_ms), (None, None));
}

#[test]
fn interleaved_samples_do_not_shorten_each_others_gaps() {
    let record = record(
        Endpoint::Completions,
        2,
        &[
            (10, r#"data: {"choices": [{"index": 0, "text": "a"}]}"#),
            (11, r#"data: {"choices": [{"index": 1, "text": "a"}]}"#),
            (30, r#"data: {"choices": [{"index": 0, "text": "a", "finish_reason": "length"}]}"#),
            (
                31,
                r#"data: {"choices": [{"index": 1, "text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 4}}"#,
            ),
        ],
    );
    assert_eq!((record.gaps_ms, record.tpot_ms), (vec![20.0, 20.0], Some(20.0)));
}

#[test]
fn a_stream_that_does_not_finish_is_never_ok() {
    let huge = format!("data: {}", " ".repeat(200));
    for (last, outcome) in [
        ("data: [DONE]", Outcome::Truncated),
        (r#"data: {"choices": [{"te"#, Outcome::Truncated),
        (r#"data: {"error": {"message": "out of memory"}}"#, Outcome::Error),
        (r#"error: {"code": 500, "message": "no slot"}"#, Outcome::Error),
        (r#"data: {"choices": [{"text": "", "finish_reason": "abort"}]}"#, Outcome::Error),
        (
            r#"data: {"error": {"message": "an engine's word is no kind", "code": "cancelled"}}"#,
            Outcome::Error,
        ),
        (&huge, Outcome::Error),
    ] {
        assert_eq!(
            record(Endpoint::Completions, 1, &[(1, r#"data: {"choices": [{"text": "a"}]}"#), (2, last)])
                .outcome,
            outcome,
            "{last}"
        );
    }
}
