//! `paceline doctor`.

use std::sync::Arc;

use anyhow::bail;
use comfy_table::presets::UTF8_HORIZONTAL_ONLY;
use comfy_table::{ContentArrangement, Table, TableComponent};
use paceline_catalog::{
    Agreement, Backend, Catalog, Diagnosis, Finding, Health, SetupError, diagnose,
};

use crate::backends::Backends;
use crate::bundled::Bundled;
use crate::print;

const LEGEND: &str = "\
repaired:     The engine gets this wrong, and the gateway gives the client the right answer.
refused:      The client gets an error that names the feature.
NOT REPAIRED: The engine gets this wrong, and the client sees that.
";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    backends: Backends,
    /// Print JSON instead of a table
    #[arg(long)]
    pub(crate) json: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let mut config = args.backends.load()?;
    for backend in config
        .backends
        .values_mut()
        .filter(|backend| backend.model.is_none())
    {
        backend.model = args.backends.model.clone();
    }
    Bundled::default().start(&mut config).await?;
    let catalog = Catalog::load(config, args.backends.tokenizer.as_deref()).await?;
    let (diagnoses, agreement) = diagnose(&catalog.backends).await;
    if args.json {
        print(&format!(
            "{:#}\n",
            serde_json::json!({"format": 1, "backends": diagnoses, "agreement": agreement})
        ));
    } else {
        print(&describe(&diagnoses, &agreement));
    }

    let errors: Vec<&str> = diagnoses
        .iter()
        .filter_map(|diagnosis| diagnosis.error.as_deref())
        .collect();
    let is_ambiguous = |backend: &Arc<Backend>| {
        backend
            .known()
            .is_some_and(|identity| identity.served.len() > 1)
    };
    if catalog.backends.iter().any(is_ambiguous) {
        bail!(SetupError::new("--model", errors.join("\n       ")));
    } else if !errors.is_empty() {
        bail!("{}", errors.join("\n       "));
    }
    Ok(())
}

fn describe(diagnoses: &[Diagnosis], agreement: &Agreement) -> String {
    let mut table = Table::new();
    table
        .load_preset(UTF8_HORIZONTAL_ONLY)
        .remove_style(TableComponent::HorizontalLines)
        .remove_style(TableComponent::MiddleIntersections);
    let width = table
        .width()
        .unwrap_or(30 + 30 * diagnoses.len() as u16)
        .max(80);
    table
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(width);
    table.set_header(
        [""].into_iter()
            .chain(diagnoses.iter().map(|diagnosis| diagnosis.backend.as_str())),
    );
    let mut row = |label: &str, text: &dyn Fn(&Diagnosis) -> Option<String>| {
        let cells = diagnoses.iter().map(|diagnosis| {
            text(diagnosis)
                .unwrap_or("–".to_owned())
                .replace(char::is_control, " ")
        });
        table.add_row([label.to_owned()].into_iter().chain(cells));
    };

    row("engine", &|diagnosis| {
        Some(format!(
            "{} {}",
            diagnosis.engine?,
            diagnosis.version.as_deref().unwrap_or_default()
        ))
    });
    row("model", &|diagnosis| diagnosis.model.clone());
    row("context length", &|diagnosis| {
        Some(diagnosis.context?.to_string())
    });
    row("vocabulary", &|diagnosis| {
        Some(diagnosis.vocabulary?.to_string())
    });
    let features = diagnoses
        .iter()
        .map(|diagnosis| &diagnosis.findings)
        .max_by_key(|findings| findings.len());
    for Finding { feature, .. } in features.into_iter().flatten() {
        row(feature, &|diagnosis| {
            diagnosis
                .findings
                .iter()
                .find(|finding| finding.feature == *feature)
                .map(in_words)
        });
    }

    row("tokens in a fixed sample", &|diagnosis| {
        Some(diagnosis.sample_tokens?.to_string())
    });
    row("greedy output", &|diagnosis| {
        Some(format!("{:?}", diagnosis.greedy_output.as_ref()?))
    });

    let agreements = [
        ("tokenizer", agreement.tokenizer),
        ("chat template", agreement.template),
        ("greedy output", agreement.greedy_output),
    ];
    let lines = agreements.into_iter().filter_map(|(subject, agrees)| {
        Some(format!(
            "The backends {} on the {subject}.\n",
            if agrees? { "agree" } else { "DISAGREE" }
        ))
    });
    format!("{table}\n{LEGEND}{}", lines.collect::<String>())
}

fn in_words(finding: &Finding) -> String {
    let status = match finding.status {
        Health::Works => "works",
        Health::Mended => "repaired",
        Health::Refused => "refused",
        Health::Unmended => "NOT REPAIRED",
        Health::NotTried => "not tried",
    };
    if finding.seen.is_empty() {
        status.to_owned()
    } else {
        format!("{status} ({})", finding.seen)
    }
}
