//! The one forwarding path: a request's calls on one backend, and on another if that fails in time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use paceline_catalog::{Fitted, PIN_HEADER, Served};
use paceline_protocol::{ApiError, Endpoint, ErrorKind, Plan};
use parking_lot::Mutex;

use crate::capture::Captured;
use crate::client::{Client, JSON};
use crate::exchange::{self, Share};
use crate::job::Job;
use crate::ledger::Ledger;
use crate::mirror;
use crate::node::Node;
use crate::routing::Route;

const DRIFT_HEADER: &str = "x-paceline-prompt-drift";
const TEMPLATE_HEADER: &str = "x-paceline-template";

/// Events on their way from the calls to the client.
pub(crate) type Outbox = Mutex<String>;

/// One backend's try at a job.
pub(crate) struct Attempt<'a> {
    pub(crate) job: &'a Job,
    pub(crate) node: &'a Node,
    /// How many tries failed before this one.
    pub(crate) retry: u32,
    pub(crate) is_mirror: bool,
    /// What its times count from: a backend does not answer for the tries before its own.
    pub(crate) began: Instant,
}

pub(crate) async fn answer(
    job: &Arc<Job>,
    mut route: Route,
    client: &mut Client,
    captured: &mut Option<Captured>,
) -> Result<(), ApiError> {
    let (mut retry, mut is_mirrored) = (0, job.is_pinned);
    let mut node = job.setup.pick(&mut route, &job.request)?;
    let mut failure: Option<ApiError> = None;
    loop {
        let _assigned = node.assigned.one();
        let began = if failure.is_some() { Instant::now() } else { job.received };
        let attempt = Attempt { job, node: &node, retry, is_mirror: false, began };
        client.set_header(PIN_HEADER, node.name());
        let tried = async {
            let (served, fitted) = tokio::select! {
                biased;
                fitted = Box::pin(attempt.fit()) => fitted?,
                left = client.left() => return Err(attempt.record_failure(left)),
            };
            describe_fit(client, &fitted);
            if !std::mem::replace(&mut is_mirrored, true) {
                mirror::copy(job);
            }
            if let Some(captured) = captured {
                captured.accepted_by(&served);
            }
            relay(&attempt, &served, &fitted.plan, client).await
        };
        let error = match tried.await {
            Ok(shares) => {
                if let Some(captured) = captured {
                    captured.completed(&shares);
                }
                finish(job, shares, client).await;
                return Ok(());
            }
            Err(error) => error,
        };
        // After a timeout the client has waited long enough.
        let is_fault = error.kind == ErrorKind::Busy
            || (error.kind.blames_backend() && error.kind != ErrorKind::Timeout);
        let is_misfit = error.kind == ErrorKind::Unsupported;
        let may_retry = !client.is_streaming() && (is_misfit || (is_fault && retry < job.config().retries));
        // If one backend was down and the next lacks a feature, the outage is the real cause.
        let error = failure
            .take()
            .filter(|earlier| is_misfit && earlier.kind != ErrorKind::Unsupported)
            .unwrap_or(error);
        let Some(next) = may_retry.then(|| job.setup.pick(&mut route, &job.request).ok()).flatten() else {
            return Err(error);
        };
        if is_fault {
            retry += 1;
            job.shared.metrics.series(node.name(), &job.model, false).retries.inc();
        }
        (node, failure) = (next, Some(error));
    }
}

fn describe_fit(client: &mut Client, fitted: &Fitted) {
    for (name, value) in [
        (DRIFT_HEADER, fitted.drift.map(|drift| drift.to_string())),
        (TEMPLATE_HEADER, fitted.template.map(str::to_owned)),
    ] {
        match value {
            Some(value) => client.set_header(name, value),
            None => _ = client.reply_headers.remove(name),
        }
    }
}

/// Sends events on as they come. While the client is slow the calls are not polled, so only its
/// own upstream waits.
async fn relay(
    attempt: &Attempt<'_>,
    served: &Served,
    plan: &Plan,
    client: &mut Client,
) -> Result<Vec<Share>, ApiError> {
    let (outbox, mut sending) = (Outbox::default(), String::new());
    let mut calls = pin!(attempt.run(served, plan, Some(&outbox)));
    loop {
        // Only polling the calls fills the outbox, so it needs no waker of its own.
        let progress = poll_fn(|context| match calls.as_mut().poll(context) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending if outbox.lock().is_empty() => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
        });
        let result = tokio::select! {
            biased;
            result = progress => result,
            left = client.left() => return Err(left),
        };
        // What came before a failure still belongs to the client.
        std::mem::swap(&mut sending, &mut outbox.lock());
        if !sending.is_empty() {
            client.send(&sending).await?;
            sending.clear();
        }
        if let Some(result) = result {
            return result;
        }
    }
}

async fn finish(job: &Job, shares: Vec<Share>, client: &mut Client) {
    let (parts, _held): (Vec<_>, Vec<_>) = shares.into_iter().map(|share| (share.part, share.held)).unzip();
    let ending = job.reply.finish(parts);
    match job.request.stream {
        true => client.end_stream(&ending).await,
        false => client.respond(200, JSON, ending.as_bytes()).await,
    }
}

impl Attempt<'_> {
    pub(crate) async fn fit(&self) -> Result<(Arc<Served>, Fitted), ApiError> {
        let job = self.job;
        let fitting = async {
            let served = served_by(self.node, &job.model).await?;
            let fitted = served.fit(&job.request, job.config().stream_upstream).await?;
            Ok((served, fitted))
        };
        let late =
            || ApiError::timeout(format!("backend `{}` did not answer a probe in time", self.node.name()));
        let result = tokio::time::timeout(job.config().timeouts.first_token, fitting)
            .await
            .unwrap_or_else(|_| Err(late()));
        match result {
            Ok((served, fitted)) => {
                let first_try = (self.retry == 0 && !self.is_mirror).then(|| job.received.elapsed());
                job.shared.metrics.fitted(&served, &fitted, first_try);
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
    ) -> Result<Vec<Share>, ApiError> {
        let request = &self.job.request;
        let one = |number| async move {
            exchange::run(self, served, plan, number, events).await.map_err(|(input, error)| {
                match request.prompts.len() {
                    2.. if request.endpoint == Endpoint::Completions => {
                        error.within(format_args!("prompt[{input}] failed"))
                    }
                    _ => error,
                }
            })
        };
        if plan.call_count() == 1 {
            return Ok(vec![one(0).await?]);
        }
        let at_once = self.job.config().limits.batch_concurrency;
        let at_once = self.node.backend.config.max_in_flight.map_or(at_once, |cap| cap.min(at_once));
        stream::iter(0..plan.call_count()).map(one).buffer_unordered(at_once.get()).try_collect().await
    }

    /// For a try that ended before it had a call to make.
    fn record_failure(&self, error: ApiError) -> ApiError {
        Ledger::open(self, None).close(Some(&error));
        error
    }
}

pub(crate) async fn served_by(node: &Node, model: &str) -> Result<Arc<Served>, ApiError> {
    let gone = || ApiError::unreachable(format!("backend `{}` does not serve `{model}`", node.name()));
    node.backend.identify().await?.find(model).cloned().ok_or_else(gone)
}
