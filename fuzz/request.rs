//! Any body is refused with a JSON error, or becomes calls that are JSON.
#![no_main]

use paceline_fuzz::{assert_json, plan};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, body @ ..] = bytes else { return };
    match plan(*choice, body) {
        Ok((_, plan)) => {
            (0..plan.call_count()).for_each(|number| assert_json(&plan.call(number).body))
        }
        Err(error) => assert_json(error.to_json().as_bytes()),
    }
});
