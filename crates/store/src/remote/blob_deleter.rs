//! Sends Azure's Delete Blob. The library has only Blob Batch, which OneLake lacks.

use std::sync::Arc;

use object_store::Error;
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider, MicrosoftAzure};
use object_store::client::{HttpClient, HttpRequestBody};
use object_store::path::Path;
use url::Url;

use super::settings::Settings;

pub(super) struct BlobDeleter {
    http: HttpClient,
    container: Url,
    account: String,
    /// `None` for anonymous requests.
    credentials: Option<AzureCredentialProvider>,
}

impl BlobDeleter {
    /// `None` for the emulator, which has batches and no directories.
    pub fn new(settings: &Settings, store: &MicrosoftAzure, http: HttpClient) -> Option<Self> {
        let (account, endpoint) = settings.azure_account()?;
        let mut container = Url::parse(&endpoint).ok()?;
        container.path_segments_mut().ok()?.push(&settings.bucket);
        let credentials = (!settings.is_anonymous()).then(|| Arc::clone(store.credentials()));
        Some(Self { http, container, account, credentials })
    }

    pub async fn delete(&self, path: &Path) -> object_store::Result<()> {
        let mut url = self.container.clone();
        url.path_segments_mut().map_err(|()| failed("the URL has no path"))?.extend(path.parts());
        let request = http::Request::delete(url.as_str()).body(HttpRequestBody::empty());
        let mut request = request.map_err(|_| failed("the URL is invalid"))?;
        if let Some(credentials) = &self.credentials {
            let credential = credentials.get_credential().await?;
            AzureAuthorizer::new(&credential, &self.account).try_authorize(&mut request)?;
        }
        // The transport has noted what a failure was.
        match self.http.execute(request).await {
            Ok(reply) if reply.status().is_success() => Ok(()),
            _ => Err(failed("the blob was not deleted")),
        }
    }
}

pub(super) fn failed(why: &str) -> Error {
    Error::Generic { store: "Azure", source: why.into() }
}
