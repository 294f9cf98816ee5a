//! Client keys and their rate limits.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_catalog::ApiKey;
use paceline_protocol::ApiError;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use crate::client::Client;

const MINUTE: Duration = Duration::from_secs(60);

pub(crate) struct Keys(Vec<Key>);

struct Key {
    secret: String,
    name: String,
    per_minute: Option<NonZero<u32>>,
    /// When the key's allowance will be whole again.
    replenished: Arc<Mutex<Instant>>,
}

impl Keys {
    /// A key that `old` has too keeps its place in its rate limit.
    pub(crate) fn new(keys: &[ApiKey], old: Option<&Self>) -> Self {
        let old_keys = old.map_or(&[][..], |Self(keys)| keys);
        let key = |(position, key): (usize, &ApiKey)| {
            let secret = key.secret();
            let replenished = match old_keys.iter().find(|old| old.secret == secret) {
                Some(old) => old.replenished.clone(),
                None => Arc::new(Mutex::new(Instant::now())),
            };
            let by_position = || format!("key-{}", position + 1);
            Key {
                secret,
                name: key.name.clone().unwrap_or_else(by_position),
                per_minute: key.requests_per_minute,
                replenished,
            }
        };
        Self(keys.iter().enumerate().map(key).collect())
    }

    /// Checks the client's key. A request that reaches an engine also counts against the key's rate.
    pub(crate) fn admit(
        &self,
        client: &mut Client,
        reaches_an_engine: bool,
    ) -> Result<(), ApiError> {
        if self.0.is_empty() {
            return Ok(());
        }

        let bearer = client
            .header("authorization")
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let offered = [
            bearer.map(|(_, key)| key.trim()),
            client.header("x-api-key"),
        ];
        let matches = |key: &&Key| {
            offered
                .iter()
                .flatten()
                .any(|offered| offered.as_bytes().ct_eq(key.secret.as_bytes()).into())
        };

        // Every key is compared, so the time taken does not tell which came close.
        let Some(key) = self.0.iter().filter(matches).fold(None, |_, key| Some(key)) else {
            client.set_header("www-authenticate", "Bearer");
            return Err(ApiError::new(
                401,
                "invalid_api_key",
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            ));
        };
        client.key = Some(key.name.clone());
        let Some(per_minute) = key.per_minute.filter(|_| reaches_an_engine) else {
            return Ok(());
        };

        spend(&mut key.replenished.lock(), per_minute, Instant::now()).map_err(|wait| {
            client.set_header("retry-after", wait.as_secs_f64().ceil().to_string());
            ApiError::new(
                429,
                "rate_limit_exceeded",
                format!("this key is limited to {per_minute} requests per minute"),
            )
        })
    }
}

/// A token bucket that holds one minute's requests. The error is how long to wait.
fn spend(
    replenished: &mut Instant,
    per_minute: NonZero<u32>,
    now: Instant,
) -> Result<(), Duration> {
    let next = now.max(*replenished) + MINUTE / per_minute.get();
    if next > now + MINUTE {
        return Err(next - (now + MINUTE));
    }
    *replenished = next;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minutes_requests_may_come_at_once_and_then_at_the_rate() {
        let start = Instant::now();
        let limit = NonZero::new(3).unwrap();
        let mut replenished = start;
        let mut at = |seconds| {
            spend(
                &mut replenished,
                limit,
                start + Duration::from_secs(seconds),
            )
            .map_err(|wait| wait.as_secs())
        };

        assert_eq!(
            [at(0), at(0), at(0), at(0), at(15), at(20), at(20)],
            [Ok(()), Ok(()), Ok(()), Err(20), Err(5), Ok(()), Err(20)]
        );
    }
}
