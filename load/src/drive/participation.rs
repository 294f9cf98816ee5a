//! The loads at which a backend is still measured, after what has gone wrong with it.

use paceline_run::profile::Step;

/// How much a backend is given up on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GiveUp {
    /// It gets one more try, at another load.
    ThisLoad,
    /// It keeps only the loads that it has got through before.
    UntriedLoads,
    Everything,
}

#[derive(Default)]
pub(super) struct Participation {
    completed: Vec<Step>,
    abandoned: Vec<Step>,
    /// The widest so far.
    given_up: Option<GiveUp>,
    last_measurement_was_abandoned: bool,
}

impl Participation {
    pub(super) fn takes_part_at(&self, load: Step) -> bool {
        let is_open = match self.given_up {
            None | Some(GiveUp::ThisLoad) => true,
            Some(GiveUp::UntriedLoads) => self.completed.contains(&load),
            Some(GiveUp::Everything) => false,
        };
        is_open && !self.abandoned.contains(&load)
    }

    pub(super) fn was_ever_given_up_on(&self) -> bool {
        self.given_up.is_some()
    }

    pub(super) fn last_measurement_was_abandoned(&self) -> bool {
        self.last_measurement_was_abandoned
    }

    pub(super) fn complete(&mut self, load: Step) {
        self.last_measurement_was_abandoned = false;
        if !self.completed.contains(&load) {
            self.completed.push(load);
        }
    }

    pub(super) fn give_up(&mut self, load: Step, extent: GiveUp) {
        self.abandoned.push(load);
        self.last_measurement_was_abandoned = true;
        if self.given_up.is_none() || extent != GiveUp::ThisLoad {
            self.given_up = Some(extent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_that_fails_under_heavy_loads_keeps_its_rounds_at_the_light_ones() {
        let loads = [1, 8, 64, 512].map(|users| Step {
            concurrency: Some(users),
            ..Step::default()
        });
        let mut participation = Participation::default();
        participation.complete(loads[0]);

        participation.give_up(loads[1], GiveUp::ThisLoad);
        assert_eq!(
            loads.map(|load| participation.takes_part_at(load)),
            [true, false, true, true]
        );

        participation.give_up(loads[2], GiveUp::UntriedLoads);
        assert_eq!(
            loads.map(|load| participation.takes_part_at(load)),
            [true, false, false, false]
        );
    }
}
