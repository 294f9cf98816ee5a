//! The one rule for who may win: in a ranking, a cost, a capacity, a gate or a tune.

use paceline_run::metric::{Count, Metric};
use paceline_run::profile::Step;
use paceline_run::store::IncidentKind;
use serde::Serialize;

use crate::audit;
use crate::read::run::{Entry, Run};
use crate::reduce::round::Round;
use crate::warning::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Audit,
    GivenUpOn,
    FarAnswers,
    Overloaded,
    MissesSlo,
    Unfinished,
}

/// Why a backend is not eligible at a load.
#[derive(Clone, Debug, Serialize)]
pub struct Exclusion {
    pub cause: Cause,
    /// A few words, for a list.
    pub why: &'static str,
    /// The whole finding, with its figures.
    #[serde(skip)]
    pub(crate) detail: String,
}

/// How a backend stands against the SLOs at a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SloResult {
    Met,
    Missed,
    /// No round was finished, or the bench did not reach the load.
    Unknown,
}

impl Exclusion {
    pub(crate) fn from_audit(kind: Kind, detail: String) -> Self {
        let cause = if kind == Kind::Overloaded {
            Cause::Overloaded
        } else {
            Cause::Audit
        };
        Self {
            cause,
            why: kind.reason(),
            detail,
        }
    }

    fn new(cause: Cause, why: &'static str, detail: String) -> Option<Self> {
        Some(Self { cause, why, detail })
    }
}

impl Entry<'_> {
    /// `None` if it is eligible: the audit has no objection to this metric, its answers are not far
    /// from the baseline's, it is not overloaded, and it keeps any SLO.
    pub(crate) fn exclusion_from(self, metric: Metric) -> Option<Exclusion> {
        if let Some(warning) = audit::own_objection(self, metric) {
            return Some(Exclusion::from_audit(warning.kind, warning.message));
        }
        if let Some(message) = self.given_up_message() {
            return Exclusion::new(Cause::GivenUpOn, "it was given up on", message);
        }
        if self.cell.finished_rounds().next().is_none() {
            let why = "it finished no round";
            return Exclusion::new(Cause::Unfinished, why, why.to_owned());
        }

        if let Some(difference) = self.run.objection_to_answers(&self.cell.backend) {
            let why = "its answers are too far from the baseline's";
            return Exclusion::new(Cause::FarAnswers, why, difference);
        }
        if self.cell.is_overloaded() {
            let detail = format!("its queue kept growing at {}", self.cell.load);
            return Some(Exclusion::from_audit(Kind::Overloaded, detail));
        }
        if self.slo_result() == Some(SloResult::Missed) {
            return Exclusion::new(
                Cause::MissesSlo,
                "it misses the SLO",
                self.attainment_in_words()?,
            );
        }
        None
    }

    /// Whether the audit lets its figure be compared with any other.
    pub(crate) fn own_figure_stands(self, metric: Metric) -> bool {
        audit::own_objection(self, metric).is_none()
    }

    /// From all that rests on its throughput, as cost and capacity do.
    pub(crate) fn exclusion(self) -> Option<Exclusion> {
        self.exclusion_from(Metric::per_second(Count::OutputTokens))
    }

    /// `None` without an SLO. A queue that grows would miss it in a longer round.
    pub(crate) fn slo_result(self) -> Option<SloResult> {
        let required = self.run.slo()?.attainment;
        let was_measured =
            self.cell.finished_rounds().next().is_some() || self.given_up_message().is_some();
        let Some(attainment) = self.cell.attainment().filter(|_| was_measured) else {
            return Some(SloResult::Unknown);
        };
        Some(if attainment < required || self.cell.is_overloaded() {
            SloResult::Missed
        } else if audit::shortfall(self).is_some() {
            SloResult::Unknown
        } else {
            SloResult::Met
        })
    }

    /// The result that each of two or more rounds gave by itself, if they all agree.
    pub(crate) fn unanimous_slo_result(self) -> Option<SloResult> {
        let required = self.run.slo()?.attainment;
        let meets =
            |round: &Round| round.attainment() >= Some(required) && !round.has_growing_queue;
        let rounds = self.cell.finished_rounds().count();
        let met = self
            .cell
            .finished_rounds()
            .filter(|round| meets(round))
            .count();
        match met {
            _ if rounds < 2 => None,
            0 => Some(SloResult::Missed),
            _ if met == rounds => self.slo_result(),
            _ => None,
        }
    }

    pub(crate) fn attainment_in_words(self) -> Option<String> {
        let required = self.run.slo()?.attainment * 100.0;
        let attained = self.cell.attainment()? * 100.0;
        Some(format!(
            "{attained:.1}% of requests met the SLOs, where {required:.1}% must"
        ))
    }

    fn given_up_message(self) -> Option<String> {
        let incident = self.run.incidents.iter().find(|incident| {
            incident.kind == IncidentKind::GaveUp
                && incident.backend == self.cell.backend
                && incident.load == self.cell.load
        });
        Some(incident?.message.clone())
    }
}

impl Run {
    pub fn meets_slo(&self, backend: &str, load: Step) -> bool {
        self.entry(backend, load).and_then(Entry::slo_result) == Some(SloResult::Met)
    }

    /// Why a backend's answers rule it out: they are past the run's `max_kl`, or without one `far`.
    pub(crate) fn objection_to_answers(&self, backend: &str) -> Option<String> {
        let fidelity = self
            .fidelity
            .iter()
            .find(|fidelity| fidelity.backend == backend)?;
        fidelity.objection(self.manifest.as_ref()?.profile.fidelity.max_kl)
    }
}
