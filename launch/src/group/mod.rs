//! Engines that take turns on one machine, each started when it is asked for.
//!
//! Requests are let in by their order of arrival. So once one waits for another engine, the running engine
//! gets no new ones, and is stopped when those that it has are over. A new engine takes all that wait for it.

mod backoff;

use std::collections::{HashMap, VecDeque};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use paceline_catalog::{Backend, Start};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::supervisor::{LaunchError, Supervisor};
use backoff::Backoff;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Stopped,
    Starting,
    Running,
    /// It died or did not start, and has not been started since.
    Failed,
}

/// Its engine is stopped when the last clone is dropped.
#[derive(Clone)]
pub struct Group {
    messages: mpsc::UnboundedSender<Message>,
    phases: watch::Receiver<Phases>,
    closing: Arc<DropGuard>,
}

/// Keeps an engine from being stopped.
pub struct Lease {
    _held: watch::Receiver<()>,
}

type Phases = HashMap<String, Phase>;

enum Message {
    Members(Vec<Arc<Backend>>),
    Request(Waiter),
}

struct Waiter {
    backend: Arc<Backend>,
    reply: oneshot::Sender<Result<Lease, LaunchError>>,
}

struct Turns {
    messages: mpsc::UnboundedReceiver<Message>,
    phases: watch::Sender<Phases>,
    supervisor: Supervisor,
    members: Vec<Arc<Backend>>,
    waiting: VecDeque<Waiter>,
    /// Each lease is a receiver of this.
    leases: watch::Sender<()>,
    backoffs: HashMap<String, Backoff>,
}

impl Group {
    /// It has no members yet.
    pub fn spawn() -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        let (phases, receiver) = watch::channel(Phases::new());
        let closing = CancellationToken::new();
        let group = Self {
            messages: sender,
            phases: receiver,
            closing: Arc::new(closing.clone().drop_guard()),
        };

        let mut turns = Turns {
            messages,
            phases,
            supervisor: Supervisor::logging_to_stderr(),
            members: Vec::new(),
            waiting: VecDeque::new(),
            leases: watch::Sender::new(()),
            backoffs: HashMap::new(),
        };
        tokio::spawn(async move {
            closing.run_until_cancelled(turns.take_all()).await;
            turns.supervisor.stop().await;
        });
        group
    }

    /// An engine that is no longer among them, with the same command, is stopped once it is idle.
    pub fn set_members(&self, members: Vec<Arc<Backend>>) {
        let _ = self.messages.send(Message::Members(members));
    }

    /// Waits until the engine answers.
    pub async fn lease(&self, backend: &Arc<Backend>) -> Result<Lease, LaunchError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.messages.send(Message::Request(Waiter {
            backend: backend.clone(),
            reply,
        }));
        let closed = |_| LaunchError::new(backend, "it is being shut down");
        answer.await.map_err(closed)?
    }

    pub fn phase(&self, backend: &str) -> Phase {
        phase_in(&self.phases.borrow(), backend)
    }

    pub async fn until(&self, backend: &str, is_wanted: impl Fn(Phase) -> bool) {
        let mut phases = self.phases.clone();
        let reached = phases.wait_for(|phases| is_wanted(phase_in(phases, backend)));
        if reached.await.is_err() {
            pending::<()>().await;
        }
    }

    /// Stops its engine for good, and returns once that has gone.
    pub async fn close(&self) {
        self.closing.token().cancel();
        self.messages.closed().await;
    }
}

impl Turns {
    async fn take_all(&mut self) {
        loop {
            let backend = self.next_wanted().await;
            self.set_phase(&backend, Phase::Starting);
            let ending = match self.start(&backend).await {
                Ok(()) => self.serve(&backend).await,
                Err(error) => {
                    self.answer_all(&backend, |_| Err(error.clone()));
                    Err((Duration::ZERO, error))
                }
            };

            let earlier = self.backoffs.remove(&backend.name);
            if let Err((lasted, cause)) = ending {
                let backoff = Backoff::after(earlier.as_ref(), lasted, cause);
                self.backoffs.insert(backend.name.clone(), backoff);
                self.set_phase(&backend, Phase::Failed);
            } else {
                tracing::info!(backend = backend.name, "stopping");
                self.set_phase(&backend, Phase::Stopped);
            }
            self.supervisor.stop().await;
        }
    }

    /// That of the first request in line, or else the one that should always run.
    async fn next_wanted(&mut self) -> Arc<Backend> {
        loop {
            self.catch_up();
            if let Some(first) = self.waiting.front() {
                return first.backend.clone();
            }

            let mut members = self.members.iter();
            let resident = members.find(|member| member.config.start == Some(Start::Always));
            let paused_until = resident.and_then(|it| self.pause_of(it)).map(|it| it.until);
            if let (Some(resident), None) = (resident, paused_until) {
                return resident.clone();
            }
            tokio::select! {
                Some(message) = self.messages.recv() => self.take_in(message),
                () = at(paused_until) => {}
            }
        }
    }

    async fn start(&mut self, backend: &Backend) -> Result<(), LaunchError> {
        let was_known = backend.known().is_some();
        let started = self.supervisor.switch_to(backend).await;
        if started.is_ok() && was_known {
            // The same command may have loaded another file. If this fails, so will the health checks.
            let _ = backend.identify_again().await;
        }
        self.catch_up();
        started.map(drop)
    }

    /// Returns when the engine should be stopped. If it dies first, the error says how long it lasted.
    async fn serve(&mut self, backend: &Backend) -> Result<(), (Duration, LaunchError)> {
        let began = Instant::now();
        self.set_phase(backend, Phase::Running);
        self.answer_all(backend, |turns| Ok(turns.lease()));

        let mut idle_since = None;
        loop {
            self.catch_up();
            let is_ours = |waiter: &mut Waiter| is_same_launch(&waiter.backend, backend);
            while let Some(waiter) = self.waiting.pop_front_if(is_ours) {
                let _ = waiter.reply.send(Ok(self.lease()));
                idle_since = None;
            }

            let member = self.members.iter().find(|it| is_same_launch(it, backend));
            let is_idle = self.leases.is_closed();
            if is_idle && (member.is_none() || !self.waiting.is_empty()) {
                return Ok(());
            }
            let idle_since = is_idle.then(|| *idle_since.get_or_insert_with(Instant::now));
            let stop_after = member.and_then(|member| member.config.stop_after);
            let stop_at = idle_since.zip(stop_after).map(|(since, wait)| since + wait);

            tokio::select! {
                biased;
                status = self.supervisor.exit() => {
                    let cause = LaunchError::new(backend, format!("its `command` died ({status})"));
                    return Err((began.elapsed(), cause));
                }
                Some(message) = self.messages.recv() => self.take_in(message),
                () = self.leases.closed(), if !is_idle => {}
                () = given_up(self.waiting.front_mut()) => {}
                () = at(stop_at) => return Ok(()),
            }
        }
    }

    /// Reads the messages that have come, and settles the requests that need wait no longer.
    fn catch_up(&mut self) {
        while let Ok(message) = self.messages.try_recv() {
            self.take_in(message);
        }
        for waiter in std::mem::take(&mut self.waiting) {
            match self.pause_of(&waiter.backend) {
                Some(backoff) => _ = waiter.reply.send(Err(backoff.cause.clone())),
                None if waiter.reply.is_closed() => {}
                None => self.waiting.push_back(waiter),
            }
        }
    }

    fn take_in(&mut self, message: Message) {
        match message {
            Message::Request(waiter) => self.waiting.push_back(waiter),
            Message::Members(members) => {
                self.members = members;
                // The new config may be the mended one.
                self.backoffs.clear();
            }
        }
    }

    fn answer_all(
        &mut self,
        backend: &Backend,
        answer: impl Fn(&Self) -> Result<Lease, LaunchError>,
    ) {
        for waiter in std::mem::take(&mut self.waiting) {
            if is_same_launch(&waiter.backend, backend) {
                let _ = waiter.reply.send(answer(self));
            } else {
                self.waiting.push_back(waiter);
            }
        }
    }

    fn lease(&self) -> Lease {
        Lease {
            _held: self.leases.subscribe(),
        }
    }

    fn pause_of(&self, backend: &Backend) -> Option<&Backoff> {
        let backoff = self.backoffs.get(&backend.name);
        backoff.filter(|backoff| !backoff.is_over())
    }

    fn set_phase(&self, backend: &Backend, phase: Phase) {
        let name = backend.name.clone();
        self.phases.send_modify(|all| _ = all.insert(name, phase));
    }
}

fn phase_in(phases: &Phases, backend: &str) -> Phase {
    phases.get(backend).copied().unwrap_or_default()
}

/// A reload makes every backend anew, and most of them are still the same engine.
fn is_same_launch(one: &Backend, other: &Backend) -> bool {
    one.name == other.name
        && one.config.url == other.config.url
        && one.config.command == other.config.command
        && one.config.directory == other.config.directory
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => pending().await,
    }
}

async fn given_up(waiter: Option<&mut Waiter>) {
    match waiter {
        Some(waiter) => waiter.reply.closed().await,
        None => pending().await,
    }
}
