//! TLS towards clients and towards engines. pingora panics on a bad file, so each is tried first.

use std::sync::Arc;

use paceline_catalog::{Config, SetupError};
use pingora_core::connectors::{ConnectorOptions, TransportConnector};
use pingora_core::listeners::tls::Acceptor;
use pingora_core::tls::{
    CryptoProvider, RootCertStore, ServerConfig, install_default_crypto_provider,
    load_ca_file_into_store, load_certs_and_key_files,
};

pub(crate) fn acceptor(config: &Config) -> Result<Option<Acceptor>, SetupError> {
    let Some(tls) = &config.tls else {
        return Ok(None);
    };

    let unusable = |cause: &dyn std::fmt::Display| {
        config.error(
            "tls",
            format!(
                "cannot use {} with {}: {cause}",
                tls.cert.display(),
                tls.key.display()
            ),
        )
    };

    let (chain, key) =
        load_certs_and_key_files(&tls.cert.to_string_lossy(), &tls.key.to_string_lossy())
            .map_err(|error| unusable(&error))?
            .ok_or_else(|| unusable(&"they must hold a PEM certificate and a PEM private key"))?;
    install_default_crypto_provider();
    let provider =
        CryptoProvider::get_default().ok_or_else(|| unusable(&"TLS is not available"))?;
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok(Some(Acceptor::from_server_config(Arc::new(
        server.map_err(|error| unusable(&error))?,
    ))))
}

pub(crate) fn connector(config: &Config) -> Result<TransportConnector, SetupError> {
    // Its pool goes unused.
    let mut options = ConnectorOptions::new(1);
    if let Some(path) = &config.upstream_ca {
        load_ca_file_into_store(path, &mut RootCertStore::empty())
            .map_err(|error| config.error("upstream_ca", error))?;
        options.ca_file = Some(path.display().to_string());
    }
    Ok(TransportConnector::new(Some(options)))
}
