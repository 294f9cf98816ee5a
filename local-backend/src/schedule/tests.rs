use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
struct Script {
    family: u32,
    prompt: usize,
    output_left: usize,
    arrives_at: usize,
    cancelled_at: usize,
}

/// Stands in for a model: each slot remembers a digest of the tokens up to its position.
fn run_pass(cache: &mut [u64], sequences: &mut [&mut Sequence<Script>]) {
    for sequence in sequences {
        let chunk = sequence.chunk();
        let mut digest = 0u64;
        for (position, &token) in sequence.tokens[..chunk.positions().end].iter().enumerate() {
            digest = digest
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(u64::from(token) + 1);
            let slot = &mut cache[chunk.blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS
                + position % BLOCK_TOKENS];
            if position >= chunk.start {
                *slot = digest;
            }
            assert_eq!(
                *slot, digest,
                "position {position} holds another sequence's keys"
            );
        }

        if sequence.is_due() {
            sequence.state.output_left -= 1;
            sequence
                .tokens
                .push((sequence.state.output_left % 2) as u32);
        }
    }
}

fn script() -> impl Strategy<Value = Script> {
    (
        0..3u32,
        1..80usize,
        1..48usize,
        0..60usize,
        prop_oneof![3 => Just(usize::MAX), 1 => 0..200usize],
    )
        .prop_map(
            |(family, prompt, output_left, arrives_at, cancelled_at)| Script {
                family,
                prompt,
                output_left,
                arrives_at,
                cancelled_at,
            },
        )
}

fn sequence(script: &Script, salt: Option<u64>) -> Sequence<Script> {
    Sequence::new(
        script.clone(),
        (0..script.prompt as u32)
            .map(|at| at / 24 * script.family)
            .collect(),
        salt,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_block_leaks_or_is_mixed_up_and_no_request_starves(
        scripts in vec(script(), 1..24),
        (blocks, sequences, prefill) in (8..24usize, 1..8usize, 1..64usize),
        salt in proptest::option::of(Just(1)),
    ) {
        let mut scheduler = Scheduler::new(Capacity { blocks, sequences, prefill });
        let mut cache = vec![0; blocks * BLOCK_TOKENS];
        for now in 0.. {
            scripts.iter().filter(|script| script.arrives_at == now).for_each(|script| scheduler.add([sequence(script, salt)]));
            scheduler.retain(|script| script.output_left > 0 && script.cancelled_at > now);
            if scheduler.counts() == (0, 0) {
                prop_assert_eq!(scheduler.cache_use(), 0.0);
                if now >= 60 { break } else { continue }
            }
            let oldest = scheduler.running.first().map(|oldest| (oldest.tokens.clone(), oldest.computed));
            let mut planned = scheduler.plan();
            let prompt_tokens: usize = planned.iter().filter(|sequence| sequence.pending() > 1).map(|sequence| sequence.scheduled).sum();
            prop_assert!((1..=sequences).contains(&planned.len()) && prompt_tokens <= prefill);
            // The oldest goes on from where it was in every pass, and each is the oldest in its turn.
            prop_assert!(oldest.is_none_or(|oldest| oldest == (planned[0].tokens.clone(), planned[0].computed)));
            run_pass(&mut cache, &mut planned);
            scheduler.finish_pass();
        }
    }
}

#[test]
fn a_prefix_is_shared_in_whole_blocks_and_only_under_the_same_salt() {
    let mut scheduler = Scheduler::new(Capacity {
        blocks: 32,
        sequences: 1,
        prefill: 100,
    });
    let mut cache = vec![0; 32 * BLOCK_TOKENS];
    let cached = [
        (50, Some(1)),
        (50, Some(1)),
        (48, Some(1)),
        (50, Some(2)),
        (50, None),
    ]
    .map(|(prompt, salt)| {
        scheduler.add([sequence(
            &Script {
                family: 1,
                prompt,
                output_left: 1,
                arrives_at: 0,
                cancelled_at: 0,
            },
            salt,
        )]);

        let mut planned = scheduler.plan();
        run_pass(&mut cache, &mut planned);
        let cached = planned[0].cached.unwrap();
        scheduler.finish_pass();
        scheduler.retain(|_| false);
        cached
    });
    assert_eq!(cached, [0, 48, 32, 0, 0]);
}

#[test]
fn a_request_with_many_choices_makes_way_for_another() {
    let mut scheduler = Scheduler::new(Capacity {
        blocks: 100,
        sequences: 4,
        prefill: 64,
    });
    scheduler.add((0..50).map(|_| Sequence::new("many", vec![1], None)));
    for sequence in scheduler.plan() {
        sequence.tokens.push(1);
    }

    scheduler.finish_pass();
    scheduler.add([Sequence::new("one", vec![1], None)]);
    assert_eq!(
        scheduler
            .plan()
            .iter()
            .map(|sequence| sequence.state)
            .collect::<Vec<_>>(),
        ["many", "many", "many", "one"]
    );
}
