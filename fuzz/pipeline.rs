//! What both fuzz targets need: a body turned into a plan, and a check that text is JSON.

use paceline_protocol::{
    Dialect, Endpoint, Engine, Input, Object, Plan, Request, RequestLimits, Target, Wire,
};

/// `choice` picks the endpoint and the engine.
pub fn plan(choice: u8, body: &[u8]) -> Result<(Request, Plan), paceline_protocol::ApiError> {
    let endpoints = [
        Endpoint::Completions,
        Endpoint::Chat,
        Endpoint::Embeddings,
        Endpoint::Responses,
        Endpoint::Messages,
    ];
    let engines = [
        Engine::Vllm,
        Engine::LlamaCpp,
        Engine::Ollama,
        Engine::AiToolkit,
        Engine::Openai,
    ];

    let limits = RequestLimits {
            choices: 8,
            ..RequestLimits::default()
        };
let no_defaults = Object::default();
    let request = Request::new(
        endpoints[usize::from(choice) % 5],
        Request::open(body, &limits)?.0,
        &no_defaults,
        &limits,
    )?;

    let dialect = Dialect::new(engines[usize::from(choice) / 5 % 5], None);
    let target = Target {
        backend: "b",
        upstream_model: "m",
        dialect: &dialect,
        render_chat: false,
        always_stream: choice > 127,
    };
    let echo = request.echo.then(|| "\"é".to_owned());
    let mut inputs: Vec<Input> = request
        .prompts
        .iter()
        .map(|prompt| Input {
            prompt: Some(prompt.clone()),
            tokens: None,
            echo: echo.clone(),
        })
        .collect();

    inputs.resize(inputs.len().max(1), Input::default());
    let plan = Plan::new(
        &request,
        &target,
        Wire::choose(&request, &target)?,
        inputs,
        request.max_tokens,
        1,
    );
    Ok((request, plan))
}

pub fn assert_json(bytes: &[u8]) {
    serde_json::from_slice::<&serde_json::value::RawValue>(bytes)
        .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(bytes)));
}
