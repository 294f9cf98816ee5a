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

/// Random sequences in scattered blocks, and what the CPU's attention makes of them.
struct Case {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    chunks: Vec<Chunk<'static>>,
    expected: Vec<f32>,
}

impl Case {
    fn new(shape: &Shape) -> Self {
        let query_width = shape.heads * shape.head_dim;
        let width = shape.kv_heads * shape.head_dim;
        let unwritten = vec![f32::NAN; BLOCKS * BLOCK_TOKENS * width];
        let mut case = Self {
            queries: Vec::new(),
            keys: unwritten.clone(),
            values: unwritten,
            chunks: Vec::new(),
            expected: Vec::new(),
        };

        let mut rng = SmallRng::seed_from_u64(1);
        let mut free = (0..BLOCKS as u32).map(|block| block * 7 % BLOCKS as u32);
        let mut pages = Pages::<f32>::new(shape, BLOCKS);
        for (start, new) in SEQUENCES {
            let block_count = (start + new).div_ceil(BLOCK_TOKENS);
            let blocks: Vec<u32> = free.by_ref().take(block_count).collect();
            for position in 0..start + new {
                let row: Vec<f32> = (0..query_width + 2 * width)
                    .map(|_| rng.random_range(-1.0..1.0))
                    .collect();
                let (query, stored) = row.split_at(query_width);
                let (key, value) = stored.split_at(width);

                let block = blocks[position / BLOCK_TOKENS] as usize;
                let offset = (block * BLOCK_TOKENS + position % BLOCK_TOKENS) * width;
                case.keys[offset..][..width].copy_from_slice(key);
                case.values[offset..][..width].copy_from_slice(value);

                let place = Place {
                    position,
                    blocks: &blocks,
                };
                pages.store(shape, stored, &place);
                if position >= start {
                    case.queries.extend(query);
                    case.expected
                        .extend(pages.attend(shape, &shape.layers[0], &row, &[place]));
                }
            }

            case.chunks.push(Chunk {
                tokens: &[0; 16][..new],
                start,
                blocks,
            });
        }
        case
    }

    /// What `host_threads.c` reads: five sizes, and then four arrays, each after its length.
    fn to_words(&self, shape: &Shape) -> Vec<u32> {
        let tokens = self.queries.len() / shape.heads / shape.head_dim;
        let window = shape.layers[0].window.unwrap_or(0);
        let sizes = [tokens, shape.heads, shape.kv_heads, shape.head_dim, window];

        let mut words = sizes.map(|size| size as u32).to_vec();
        for array in [
            bytemuck::cast_slice::<f32, u32>(&self.queries),
            bytemuck::cast_slice(&self.keys),
            bytemuck::cast_slice(&self.values),
            &Paging::new(&self.chunks).0,
        ] {
            words.push(array.len() as u32);
            words.extend(array);
        }
        words
    }
}

#[test]
fn the_cuda_kernel_attends_as_the_cpu_does() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("kernel");
    let input = folder.path().join("input");
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/src/compute/device/host_threads.c"
    );
    let compiled = Command::new("cc")
        .args(["-O1", source, "-lm", "-o"])
        .arg(&program)
        .status();
    assert!(compiled.unwrap().success());

    for (heads, kv_heads, head_dim, window) in [
        (2, 2, 64, None),
        (4, 1, 128, None),
        (6, 2, 64, Some(100)),
        (1, 1, 256, Some(300)),
    ] {
        let mut shape = Shape::llama([1, 32, 32, heads, kv_heads, head_dim, 1]);
        shape.layers[0].window = window;
        shape.scales.attention = 1.0;
        let case = Case::new(&shape);

        std::fs::write(&input, bytemuck::cast_slice(&case.to_words(&shape))).unwrap();
        let stdin = std::fs::File::open(&input).unwrap();
        let output = Command::new(&program).stdin(stdin).output().unwrap().stdout;

        let (numbers, _) = output.as_chunks();
        assert_eq!(numbers.len(), case.expected.len());
        for (&bytes, expected) in numbers.iter().zip(case.expected) {
            let error = (f32::from_ne_bytes(bytes) - expected).abs();
            assert!(error < 1e-4, "{heads} heads of {head_dim}");
        }
    }
}
