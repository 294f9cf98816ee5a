//! Any upstream bytes give an error or well-formed output, and the same one however they are split.
#![no_main]

use std::time::Instant;

use paceline_fuzz::{assert_json, plan};
use paceline_protocol::{
    ApiError, Endpoint, Part, Plan, Reader, Record, Reply, ReplyLimits, Request,
};

fn relay(
    request: &Request,
    plan: &Plan,
    bytes: &[u8],
    piece_size: usize,
) -> Result<String, ApiError> {
    let call = plan.call(0);
let reply = Reply::new(request, "1", "m", 1);
let now = Instant::now();
    let mut reader = Reader::new(&call, now, ReplyLimits::default());
let mut part = Part::new(&call);
let mut out = String::new();
    for piece in bytes.chunks(piece_size) {
        reader.feed(piece, now, |event| part.push(&reply, event, &mut out))?;
    }
    reader.end(now, |event| part.push(&reply, event, &mut out))?;
    reader.texts();
    reader.write_to(&mut Record::default(), now);
    part.set_usage(reader.usage().cloned());
    Ok(out + &reply.finish(vec![part]))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, options, body @ ..] = bytes else {
        return;
    };
    let [stream, echo, logprobs, two] = [1, 2, 4, 8].map(|bit| options & bit != 0);
    let request = serde_json::json!({
        "prompt": "a", "input": "a", "messages": [{}], "n": 1 + u8::from(two),
        "stream": stream, "stream_options": {"include_usage": true}, "echo": echo, "logprobs": logprobs,
    });
    let Ok((request, plan)) = plan(*choice, request.to_string().as_bytes()) else {
        return;
    };
    let [whole, split] = [usize::MAX, 1 + usize::from(options >> 4)]
        .map(|size| relay(&request, &plan, body, size).map_err(|error| error.to_json()));
    assert_eq!(whole, split);
    match whole {
        Ok(_)
            if request.stream
                && !matches!(request.endpoint, Endpoint::Completions | Endpoint::Chat) => {}
        Ok(events) if request.stream => {
            let events = events
                .strip_suffix("data: [DONE]\n\n")
                .expect("one [DONE], at the end");
            events.split_terminator("\n\n").for_each(|event| {
                assert_json(
                    event
                        .strip_prefix("data: ")
                        .expect("a data line")
                        .as_bytes(),
                )
            });
        }
        Ok(json) | Err(json) => assert_json(json.as_bytes()),
    }
});
