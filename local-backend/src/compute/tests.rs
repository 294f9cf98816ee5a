//! The CUDA kernel's source, compiled for this machine, against the CPU's attention.

use std::process::Command;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::cpu::{Pages, Place};
use super::device::Paging;
use crate::shape::{BLOCK_TOKENS, Chunk, Shape};

const BLOCKS: usize = 540;
/// Each sequence's earlier tokens and new ones: a long decode, chunks across a tile's edge, and a first token.
const SEQUENCES: [(usize, usize); 4] = [(8191, 1), (120, 11), (0, 1), (30, 3)];

#[test]
fn the_cuda_kernel_attends_as_the_cpu_does() {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/src/compute/device/host_threads.c"
    );
    let program = folder.path().join("kernel");
    let input = folder.path().join("input");
    assert!(
        Command::new("cc")
            .args(["-O1", source, "-lm", "-o"])
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    for (heads, kv_heads, head_dim, window) in [
        (2, 2, 64, None),
        (4, 1, 128, None),
        (6, 2, 64, Some(100)),
        (1, 1, 256, Some(300)),
    ] {
        let mut shape = Shape::llama([1, 32, 32, heads, kv_heads, head_dim, 1]);
        let mut rng = SmallRng::seed_from_u64(1);
        shape.layers[0].window = window;
        shape.scales.attention = 1.0;
        let width = kv_heads * head_dim;
        let mut free = (0..BLOCKS as u32).map(|block| block * 7 % BLOCKS as u32);
        let mut pages = Pages::<f32>::new(&shape, BLOCKS);
        let mut cache = [(); 2].map(|()| vec![f32::NAN; BLOCKS * BLOCK_TOKENS * width]);
        let mut chunks = Vec::new();
        let mut queries = Vec::new();
        let mut expected = Vec::new();
        for (start, new) in SEQUENCES {
            let blocks: Vec<_> = free
                .by_ref()
                .take((start + new).div_ceil(BLOCK_TOKENS))
                .collect();
            for position in 0..start + new {
                let row: Vec<_> = (0..heads * head_dim + 2 * width)
                    .map(|_| rng.random_range(-1.0..1.0))
                    .collect();
                let place = Place {
                    position,
                    blocks: &blocks,
                };
                let (query, stored) = row.split_at(heads * head_dim);
                let slot = blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS
                    + position % BLOCK_TOKENS;
                cache
                    .iter_mut()
                    .zip(stored.chunks(width))
                    .for_each(|(cache, own)| cache[slot * width..][..width].copy_from_slice(own));
                pages.store(&shape, stored, &place);
                if position >= start {
                    queries.extend(query);
                    expected.extend(pages.attend(&shape, &shape.layers[0], &row, &[place]));
                }
            }
            chunks.push(Chunk {
                tokens: &[0; 16][..new],
                start,
                blocks,
            });
        }
        let mut words = Vec::from(
            [
                queries.len() / heads / head_dim,
                heads,
                kv_heads,
                head_dim,
                window.unwrap_or(0),
            ]
            .map(|size| size as u32),
        );
        for array in [
            bytemuck::cast_slice::<f32, u32>(&queries),
            bytemuck::cast_slice(&cache[0]),
            bytemuck::cast_slice(&cache[1]),
            &Paging::new(&chunks).0,
        ] {
            words.extend([array.len() as u32].iter().chain(array));
        }
        std::fs::write(&input, bytemuck::cast_slice(&words)).unwrap();
        let output = Command::new(&program)
            .stdin(std::fs::File::open(&input).unwrap())
            .output()
            .unwrap()
            .stdout;
        let found = output
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_ne_bytes(bytes));
        assert_eq!(found.len(), expected.len());
        assert!(
            found
                .zip(expected)
                .all(|(found, expected)| (found - expected).abs() < 1e-4),
            "{heads} heads of {head_dim}"
        );
    }
}
