//! Decides which measurements a run has: the rounds of its sweep, or those of its search.

use std::ops::Range;
use std::time::Instant;

use paceline_analysis::{Run, rounds_needed};
use paceline_run::BenchError;
use paceline_run::profile::{Profile, SearchRange, Shape, Step, users};

use super::order::{Grouping, measurements_of_round};
use super::runner::{Planned, Runner};
use super::search::Search;

/// A backend, by its position in the plan, at a load.
type Placement = (usize, Step);

/// A further round is begun only if one this much slower than the last would end in time.
const MARGIN: f64 = 1.25;

/// After `fewest_rounds`, no round is begun that would end later than `at`.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    pub fewest_rounds: u32,
}

pub struct Rounds<'a> {
    runner: Runner<'a>,
    /// Every load so far, in the order in which it first came.
    loads: Vec<Step>,
    deadline: Option<Deadline>,
    /// How many rounds there were, if the deadline ended them.
    cut_short_at: Option<u32>,
}

impl<'a> Rounds<'a> {
    /// Takes all the measurements of the runner's plan.
    pub async fn run(runner: Runner<'a>) -> Result<(), BenchError> {
        Self::run_until(runner, None).await.map(drop)
    }

    /// Returns how many rounds there were, if the deadline ended them.
    pub async fn run_until(
        runner: Runner<'a>,
        deadline: Option<Deadline>,
    ) -> Result<Option<u32>, BenchError> {
        let spec = runner.plan.profile.load.clone();
        let mut rounds = Self {
            runner,
            loads: spec.steps(),
            deadline,
            cut_short_at: None,
        };

        if rounds.runner.plan.has_timetable() {
            rounds.warm_up_ahead().await?;
        }
        if let Some(range) = spec.search {
            for shape in spec.each_shape() {
                rounds.search(range, shape).await?;
            }
        } else {
            let placements = each_at_each(&rounds.all_backends(), &spec.steps());
            rounds.measure(&placements, 0).await?;
        }
        rounds.runner.ask_for_answers_at_the_end().await?;
        Ok(rounds.cut_short_at)
    }

    fn all_backends(&self) -> Vec<usize> {
        (0..self.runner.plan.clients.len()).collect()
    }

    /// A timetable leaves no room for a warm-up between measurements.
    async fn warm_up_ahead(&mut self) -> Result<(), BenchError> {
        let Some(heaviest) = self.loads.iter().copied().max_by_key(users) else {
            return Ok(());
        };
        for backend in self.all_backends() {
            if !self.runner.plan.clients[backend].has_command() {
                self.runner.warm_up(backend, heaviest).await?;
            }
        }
        Ok(())
    }

    /// The planned rounds from `first_round` on, and then those that a precision target asks for.
    async fn measure(
        &mut self,
        placements: &[Placement],
        first_round: u32,
    ) -> Result<(), BenchError> {
        let Profile {
            rounds: planned_rounds,
            max_rounds,
            precision,
            ..
        } = self.runner.plan.profile;
        self.take_rounds(placements, first_round..planned_rounds)
            .await?;

        let Some(precision) = precision else {
            return Ok(());
        };
        let run = Run::read(&self.runner.folder.path)?;
        let needed = |&(_, load): &Placement| rounds_needed(&run, load, precision).min(max_rounds);
        let mut open = placements.to_vec();
        let mut done = planned_rounds;
        loop {
            open.retain(|placement| needed(placement) > done);
            let Some(until) = open.iter().map(needed).min() else {
                return Ok(());
            };
            self.take_rounds(&open, done..until).await?;
            done = until;
        }
    }

    async fn take_rounds(
        &mut self,
        placements: &[Placement],
        rounds: Range<u32>,
    ) -> Result<(), BenchError> {
        let grouping = if self.runner.plan.starts_engines() {
            Grouping::ByBackend
        } else {
            Grouping::ByLoad
        };
        let mut measurements_left = rounds.len() * placements.len();
        for round in rounds.clone() {
            let takes_part =
                |&(backend, load): &Placement| self.runner.takes_part_at(backend, load);
            if self.cut_short_at.is_some() || !placements.iter().any(takes_part) {
                break;
            }
            let began = Instant::now();
            for (backend, load) in measurements_of_round(round, placements, grouping) {
                measurements_left -= 1;
                let planned = Planned {
                    backend,
                    load,
                    load_number: self.number_of(load),
                    round,
                    planned_rounds: rounds.end,
                    measurements_left,
                };
                self.runner.take(planned).await?;
            }

            let end_of_the_next = Instant::now() + began.elapsed().mul_f64(MARGIN);
            let is_last = |it: Deadline| round + 1 >= it.fewest_rounds && end_of_the_next > it.at;
            self.cut_short_at = self.deadline.is_some_and(is_last).then_some(round + 1);
        }
        Ok(())
    }

    fn number_of(&mut self, load: Step) -> usize {
        if let Some(number) = self.loads.iter().position(|&known| known == load) {
            return number;
        }
        self.loads.push(load);
        self.loads.len() - 1
    }

    /// Where each round costs a start of the engine or a whole trace, the bisection takes one round at a
    /// load, and only the two loads that it ends between get the others.
    async fn search(&mut self, range: SearchRange, shape: Option<Shape>) -> Result<(), BenchError> {
        let spec = self.runner.plan.profile.load.clone();
        let confirms_later = self.runner.plan.starts_engines() || spec.searches_replicas();
        let mut search = Search::new(range, self.all_backends().len());
        let mut confirmed = Vec::new();
        loop {
            while let Some((size, backends)) = search.next() {
                let placements = each_at_each(&backends, &[spec.searched(size, shape)]);
                if confirms_later {
                    self.take_rounds(&placements, 0..1).await?;
                } else {
                    self.measure(&placements, 0).await?;
                }
                self.tell(&mut search, &placements)?;
            }

            let ends = search
                .ends()
                .map(|(backend, size)| (backend, spec.searched(size, shape)));
            let unconfirmed: Vec<Placement> = ends.filter(|end| !confirmed.contains(end)).collect();
            if !confirms_later || unconfirmed.is_empty() {
                return Ok(());
            }
            self.measure(&unconfirmed, 1).await?;
            self.tell(&mut search, &unconfirmed)?;
            confirmed.extend(unconfirmed);
        }
    }

    fn tell(&self, search: &mut Search, measured: &[Placement]) -> Result<(), BenchError> {
        let run = Run::read(&self.runner.folder.path)?;
        for &(backend, load) in measured {
            let name = self.runner.plan.clients[backend].name();
            search.note(backend, load.size(), run.meets_slo(name, load));
        }
        Ok(())
    }
}

fn each_at_each(backends: &[usize], loads: &[Step]) -> Vec<Placement> {
    let at_each_load = |&backend: &usize| loads.iter().map(move |&load| (backend, load));
    backends.iter().flat_map(at_each_load).collect()
}
