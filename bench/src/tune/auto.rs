//! `vary = "auto"`: the settings that each engine's own tuning guide names.

use std::path::Path;

use indexmap::IndexMap;
use paceline_catalog::{BackendConfig, Config, SetupError};
use paceline_run::profile::{Profile, users};
use toml::Value;

/// Stands for the users of a load that is a rate.
const USERS_OF_A_RATE: usize = 32;
const VLLM_NGRAMS: &str = r#"{"method":"ngram","num_speculative_tokens":4,"prompt_lookup_max":4}"#;

#[derive(Clone, Copy)]
enum Program {
    LlamaCpp,
    Vllm,
    Sglang,
    Bundled,
}

/// What the values depend on.
struct Situation {
    users: usize,
    cores: usize,
    has_gpu: bool,
    /// Speculation gains nothing on made-up words.
    has_real_text: bool,
}

struct Setting {
    name: &'static str,
    /// If the command has any of these flags, the user has chosen already.
    flags: &'static [&'static str],
    /// Each is arguments with spaces between them.
    values: Vec<String>,
}

/// An engine's command, made ready to be a backend.
#[doc(hidden)]
pub struct Launch {
    pub name: &'static str,
    pub line: String,
    pub url: String,
}

impl Launch {
    /// Adds the flags for a free port on loopback, where `words` lack them.
    pub fn of(words: &[String]) -> Result<Self, SetupError> {
        let refuse = |problem: &str| SetupError::new("the command after `--`", problem);
        let program = Program::among(words).ok_or_else(|| {
            refuse("runs none of llama-server, vllm, sglang and `paceline local`; give it as --command NAME=COMMAND")
        })?;
        let line = shlex::try_join(words.iter().map(String::as_str));
        let mut line = line.map_err(|error| refuse(&error.to_string()))?;

        let mut value_of = |flag: &str, default: &str| {
            let given = value_in(words, flag);
            if given.is_none() {
                line = format!("{line} {flag} {default}");
            }
            given.unwrap_or(default).to_owned()
        };
        let address = match program {
            Program::Bundled => value_of("--listen", "127.0.0.1:{port}"),
            _ => [
                value_of("--host", "127.0.0.1"),
                value_of("--port", "{port}"),
            ]
            .join(":"),
        };
        Ok(Self {
            name: program.name(),
            line,
            url: format!("http://{}", address.replace("0.0.0.0", "127.0.0.1")),
        })
    }
}

/// Gives each backend that has `vary = "auto"` its combinations.
#[doc(hidden)]
pub fn choose_settings(config: &mut Config, profile: &Profile) -> Result<(), SetupError> {
    let situation = Situation::of(profile);
    for name in config.backends.keys().cloned().collect::<Vec<_>>() {
        let backend = &mut config.backends[&name];
        if backend.written.is_auto {
            let settings = settings_for(backend, &situation);
            let varied = settings.and_then(|settings| backend.vary_over(&name, &settings));
            varied.map_err(|problem| config.error(&format!("backends.{name}.vary"), problem))?;
        }
    }
    Ok(())
}

fn settings_for(
    backend: &BackendConfig,
    situation: &Situation,
) -> Result<IndexMap<String, Vec<Value>>, String> {
    let words = match &backend.command[..] {
        [] if backend.weights.is_some() => return Ok(keys_for_bundled(backend, situation)),
        [shell, flag, line] if shell == "sh" && flag == "-c" => last_command(line)?,
        words => words.to_vec(),
    };
    let program = Program::among(&words).ok_or(
        "\"auto\" knows llama-server, vllm, sglang and the bundled engine, and `command` ends in none of them",
    )?;

    let is_given = |flag: &&str| words.iter().any(|word| is_flag(word, flag));
    let mut settings = IndexMap::new();
    for mut setting in program.settings(situation) {
        setting.values.dedup();
        if !setting.values.is_empty() && !setting.flags.iter().any(is_given) {
            let all = [String::new()].into_iter().chain(setting.values);
            let as_list = |value: String| value.split_whitespace().collect::<Vec<_>>().into();
            settings.insert(setting.name.to_owned(), all.map(as_list).collect());
        }
    }
    Ok(settings)
}

/// The words of the command that an argument at the end of `line` would go to.
fn last_command(line: &str) -> Result<Vec<String>, String> {
    let words = shlex::split(line).ok_or("`command` has a quote that is not closed")?;
    let is_end = |word: &String| word.ends_with([';', '|', '&']);
    Ok(words.rsplit(is_end).next().unwrap_or_default().to_vec())
}

fn keys_for_bundled(
    backend: &BackendConfig,
    situation: &Situation,
) -> IndexMap<String, Vec<Value>> {
    let mut keys = IndexMap::new();
    if backend.dtype.is_none() {
        keys.insert(
            "dtype".to_owned(),
            ["auto", "q8_0", "q6_k"].map(Value::from).into(),
        );
    }
    if backend.max_sequences.is_none() && situation.users > 1 {
        let counts = [situation.users, situation.users.div_ceil(2)];
        keys.insert(
            "max_sequences".to_owned(),
            counts.map(|count| Value::Integer(count as i64)).into(),
        );
    }
    keys
}

/// vLLM also takes underscores in its flags.
fn is_flag(word: &str, flag: &str) -> bool {
    word.split('=').next().unwrap_or(word).replace('_', "-") == flag
}

fn value_in<'a>(words: &'a [String], flag: &str) -> Option<&'a str> {
    let position = words.iter().rposition(|word| is_flag(word, flag))?;
    let attached = words[position].split_once('=').map(|(_, value)| value);
    attached.or(words.get(position + 1).map(String::as_str))
}

impl Situation {
    fn of(profile: &Profile) -> Self {
        let loads = profile.load.steps();
        let has_driver = ["/dev/nvidiactl", "/dev/kfd"]
            .iter()
            .any(|path| Path::new(path).exists());
        Self {
            users: loads
                .iter()
                .filter_map(users)
                .max()
                .unwrap_or(USERS_OF_A_RATE),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            has_gpu: has_driver || cfg!(target_os = "macos"),
            has_real_text: profile.workload.corpus.is_some() || profile.workload.file.is_some(),
        }
    }
}

impl Setting {
    /// The first of `flags` is the one that takes each of `values`.
    fn new<T: std::fmt::Display>(
        name: &'static str,
        flags: &'static [&'static str],
        values: &[T],
    ) -> Self {
        let values = values.iter().map(|value| format!("{} {value}", flags[0]));
        Self {
            name,
            flags,
            values: values.collect(),
        }
    }

    fn only_if(mut self, applies: bool) -> Self {
        self.values.retain(|_| applies);
        self
    }
}

impl Program {
    fn among(words: &[String]) -> Option<Self> {
        let named = |(position, word): (usize, &String)| {
            let next = words.get(position + 1).map(String::as_str);
            match (word.rsplit('/').next()?, next) {
                ("llama-server", _) => Some(Self::LlamaCpp),
                ("vllm", Some("serve")) | ("vllm.entrypoints.openai.api_server", _) => {
                    Some(Self::Vllm)
                }
                ("sglang", Some("serve")) | ("sglang.launch_server", _) => Some(Self::Sglang),
                ("paceline", Some("local")) => Some(Self::Bundled),
                _ => None,
            }
        };
        words.iter().enumerate().find_map(named)
    }

    fn name(self) -> &'static str {
        match self {
            Self::LlamaCpp => "llama",
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::Bundled => "local",
        }
    }

    fn settings(self, situation: &Situation) -> Vec<Setting> {
        let &Situation {
            users,
            cores,
            has_gpu,
            has_real_text,
        } = situation;
        let slots = |flags| Setting::new("slots", flags, &[users, users.div_ceil(2)]);
        let chunk = |flags| Setting::new("chunk", flags, &[2048, 16_384]);
        let threads = |flags, counts| Setting::new("threads", flags, counts).only_if(!has_gpu);
        let memory = |flags| Setting::new("memory_share", flags, &[0.95]).only_if(has_gpu);
        let fp8 = Setting::new("kv_type", &["--kv-cache-dtype"], &["fp8_e4m3"]).only_if(has_gpu);
        let speculation =
            |flags, value| Setting::new("speculation", flags, &[value]).only_if(has_real_text);
        let thread_counts = [cores, cores.div_ceil(2)];

        match self {
            Self::LlamaCpp => vec![
                slots(&["-np", "--parallel"]),
                Setting::new(
                    "chunk",
                    &["-ub", "--ubatch-size"],
                    &[if has_gpu { 2048 } else { 128 }],
                ),
                threads(&["-t", "--threads"], &thread_counts[..]),
                Setting::new("flash_attention", &["-fa", "--flash-attn"], &["off"]),
                Setting::new(
                    "kv_type",
                    &["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"],
                    &["q8_0 -ctv q8_0"],
                ),
                speculation(&["--spec-type", "-md", "--model-draft"], "ngram-simple"),
            ],
            Self::Vllm => vec![
                slots(&["--max-num-seqs"]),
                chunk(&["--max-num-batched-tokens"]),
                memory(&["--gpu-memory-utilization"]),
                fp8,
                speculation(&["--speculative-config"], VLLM_NGRAMS),
            ],
            Self::Sglang => vec![
                slots(&["--max-running-requests"]),
                chunk(&["--chunked-prefill-size"]),
                Setting::new("order", &["--schedule-policy"], &["lpm"]),
                memory(&["--mem-fraction-static"]),
                fp8,
                speculation(&["--speculative-algorithm"], "NGRAM").only_if(has_gpu),
            ],
            Self::Bundled => vec![
                slots(&["--max-sequences"]),
                Setting::new("weights_type", &["--dtype"], &["q8_0", "q6_k"]),
                Setting::new("kv_type", &["--kv-dtype"], &["q8_0"]).only_if(!has_gpu),
                threads(&["--threads"], &thread_counts[1..]),
            ],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings_of(line: &str, has_gpu: bool) -> Result<String, String> {
        let text = format!("backends.a.command = '{line}'");
        let backend = &Config::parse(&text, "c.toml").unwrap().backends["a"];
        let situation = Situation {
            users: 8,
            cores: 4,
            has_gpu,
            has_real_text: false,
        };
        let names: Vec<String> = settings_for(backend, &situation)?.into_keys().collect();
        Ok(names.join(" "))
    }

    #[test]
    fn what_the_user_has_set_and_what_the_machine_lacks_is_not_varied() {
        let llama = "cd models && /opt/llama-server -m a.gguf --parallel 2 -ctv q4_0";
        assert_eq!(
            settings_of(llama, false).unwrap(),
            "chunk threads flash_attention"
        );
        let vllm = "vllm serve m --max_num_seqs=4";
        assert_eq!(settings_of(vllm, false).unwrap(), "chunk");
        assert_eq!(
            settings_of(vllm, true).unwrap(),
            "chunk memory_share kv_type"
        );
        assert!(settings_of("llama-server -m a.gguf | tee log", false).is_err());
    }

    #[test]
    fn a_command_gets_a_free_port_on_loopback_unless_it_has_its_own() {
        let launch = |line: &str| {
            let launch = Launch::of(&shlex::split(line).unwrap()).unwrap();
            [launch.line, launch.url]
        };
        assert_eq!(
            launch("vllm serve 'a b'"),
            [
                "vllm serve 'a b' --host 127.0.0.1 --port {port}",
                "http://127.0.0.1:{port}"
            ]
        );
        let own = "llama-server --host 0.0.0.0 --port 9";
        assert_eq!(launch(own), [own, "http://127.0.0.1:9"]);
    }
}
