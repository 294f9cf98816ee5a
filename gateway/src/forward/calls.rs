//! One backend's try at a request: adapting it, and running the calls that it becomes.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use paceline_catalog::{Fitted, Served};
use paceline_protocol::{ApiError, Endpoint, Plan};

use super::exchange::{self, FinishedCall};
use super::inbound::{Attempt, Outbox};
use super::recorder::Recorder;

impl Attempt<'_> {
    pub(crate) async fn fit(&self) -> Result<(Arc<Served>, Fitted), ApiError> {
        let inbound = self.inbound;
        let fitting = async {
            let served = self.node.identify(&inbound.model).await?;
            let fitted = served
                .fit(&inbound.request, inbound.config().stream_upstream)
                .await?;
            Ok((served, fitted))
        };
        let late = || {
            ApiError::timeout(format!(
                "backend `{}` did not answer a probe in time",
                self.node.name()
            ))
        };

        let result = tokio::time::timeout(inbound.config().timeouts.first_token, fitting)
            .await
            .unwrap_or_else(|_| Err(late()));
        match result {
            Ok((served, fitted)) => {
                let first_try =
                    (self.retry == 0 && !self.is_mirror).then(|| inbound.received.elapsed());
                inbound.shared.metrics.fitted(&served, &fitted, first_try);
                Ok((served, fitted))
            }
            Err(error) if error.kind.blames_backend() => Err(self.record_failure(error)),
            Err(refusal) => Err(refusal),
        }
    }

    /// The first failure drops, and so cancels, all the other calls.
    pub(crate) async fn run(
        &self,
        served: &Served,
        plan: &Plan,
        events: Option<&Outbox>,
    ) -> Result<Vec<FinishedCall>, ApiError> {
        let request = &self.inbound.request;
        let one = |number| async move {
            exchange::run(self, served, plan, number, events)
                .await
                .map_err(|(input, error)| match request.prompts.len() {
                    2.. if request.endpoint == Endpoint::Completions => {
                        error.within(format_args!("prompt[{input}] failed"))
                    }
                    _ => error,
                })
        };

        if plan.call_count() == 1 {
            return Ok(vec![one(0).await?]);
        }
        let at_once = self.inbound.config().limits.batch_concurrency;
        let at_once = self
            .node
            .backend
            .config
            .max_in_flight
            .map_or(at_once, |cap| cap.min(at_once));

        stream::iter(0..plan.call_count())
            .map(one)
            .buffer_unordered(at_once.get())
            .try_collect()
            .await
    }

    /// For a try that ended before it had a call to make.
    pub(super) fn record_failure(&self, error: ApiError) -> ApiError {
        Recorder::open(self, None).close(Some(&error));
        error
    }
}
