//! What `tune --dry-run` prints.

use humantime_serde::re::humantime::format_duration;
use paceline_catalog::{Config, SetupError};
use paceline_run::profile::Profile;
use paceline_run::store::Candidate;
use paceline_workload::Speed;

use super::Tune;
use super::budget::DEFAULT_BUDGET;
use super::candidates::{as_candidate, is_screened};
use super::finals::FEWEST_FINAL_ROUNDS;
use super::screening::Screening;
use super::selection::FINALISTS;
use crate::Bench;

impl Tune {
    /// What a tune among `backends` would do, in words.
    pub fn describe(&self, bench: &Bench, backends: &[String]) -> Result<String, SetupError> {
        let candidates = bench.choose(backends, |name| name)?;
        let (count, names) = (candidates.len(), candidates.join("\n  "));
        let work = self.describe_work(bench, backends, count + count / 2)?;
        Ok(format!(
            "{work}{count} candidates, the first being the baseline:\n  {names}\n"
        ))
    }

    /// Like [`Self::describe`], with only the first trials of a table that is screened.
    #[doc(hidden)]
    pub fn describe_for(&self, bench: &Bench, config: &Config) -> Result<String, SetupError> {
        let names: Vec<String> = config.backends.keys().cloned().collect();
        let chosen = bench.choose(&names, |name| name)?;
        let candidates = chosen
            .iter()
            .map(|name| as_candidate(name, &config.backends[name]));
        let candidates = &candidates.collect::<Vec<_>>();
        let is_large =
            |start: &Candidate| is_screened(&start.name, &config.backends[&start.name], candidates);
        let tables = || candidates.chunk_by(|one, other| one.backend == other.backend);
        let starts = tables()
            .map(|table| &table[0])
            .filter(|start| is_large(start));
        let starts: Vec<String> = starts.map(|start| start.name.clone()).collect();
        if starts.is_empty() {
            return self.describe(bench, &names);
        }

        let trials = Screening::likely_trials(candidates, &starts);
        let mut text = self.describe_work(bench, &names, trials)?;
        for table in tables() {
            let (start, count) = (&table[0], table.len());
            let (how, listed) = if is_large(start) {
                let changes = Screening { candidates, start }.single_changes();
                let trials = Screening::most_trials(changes.len());
                (
                    format!("screened in at most {trials} short trials, starting with these"),
                    changes,
                )
            } else {
                (
                    "all tried".to_owned(),
                    table.iter().map(|it| it.name.as_str()).collect(),
                )
            };
            text += &format!(
                "{}: {count} candidates, {how}:\n  {}\n",
                start.backend,
                listed.join("\n  ")
            );
        }
        Ok(text)
    }

    fn describe_work(
        &self,
        bench: &Bench,
        backends: &[String],
        trials: usize,
    ) -> Result<String, SetupError> {
        let budget = format_duration(
            self.budget
                .or(bench.profile.budget)
                .unwrap_or(DEFAULT_BUDGET),
        );

        let of_bench = bench.describe(backends)?;
        let is_replaced = |line: &str| {
            ["backends", "in all", "time"]
                .iter()
                .any(|label| line.starts_with(label))
        };
        let plan: Vec<&str> = of_bench.lines().filter(|line| !is_replaced(line)).collect();

        // A trial is half a round.
        let finalists = trials.min(FINALISTS + 1);
        let finals = finalists * bench.profile.rounds.max(FEWEST_FINAL_ROUNDS) as usize;
        let one_round = Profile {
            rounds: 1,
            ..bench.profile.clone()
        };
        let time =
            bench
                .forecast()
                .in_words(&one_round, trials.div_ceil(2) + finals, Speed::ASSUMED);
        Ok(format!(
            "{}\ntime        {time}, and about {} starts of an engine\nbudget      {budget}, which it shortens its trials to fit\n",
            plan.join("\n"),
            trials + finals
        ))
    }
}
