//! Builds the `object_store` client of a bucket.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{Certificate, ClientOptions, ObjectStore, Result, RetryConfig};

use super::address::Cloud;
use super::credential_process::CredentialProcess;
use super::settings::Settings;
use super::transport::Connector;
use crate::sync::Mutex;

/// The calls that all three clouds have.
#[async_trait]
pub(super) trait Objects: ObjectStore + MultipartStore + PaginatedListStore {
    /// Gets credentials, unless those at hand are still good.
    async fn log_in(&self) -> Result<()>;
}

macro_rules! objects {
    ($($store:ty),*) => {$(
        #[async_trait]
        impl Objects for $store {
            async fn log_in(&self) -> Result<()> {
                self.credentials().get_credential().await.map(drop)
            }
        }
    )*};
}

objects!(AmazonS3, GoogleCloudStorage, MicrosoftAzure);

pub(super) struct Client {
    /// With the region that S3 named, once it has.
    objects: Mutex<(Arc<dyn Objects>, Option<String>)>,
    pub has_answered: AtomicBool,
}

impl Client {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let objects = Mutex::new((build(settings, None)?, None));
        Ok(Self { objects, has_answered: AtomicBool::new(false) })
    }

    pub fn objects(&self) -> Arc<dyn Objects> {
        Arc::clone(&self.objects.lock().0)
    }

    /// Goes to the region that S3 named in its reply to `asker`, unless the user chose one. Returns
    /// whether to ask again.
    pub fn move_to(
        &self,
        region: &str,
        asker: &Arc<dyn Objects>,
        settings: &Settings,
    ) -> io::Result<bool> {
        let mut objects = self.objects.lock();
        if objects.1.is_none() && settings.cloud == Cloud::S3 && !settings.has("aws_region") {
            *objects = (build(settings, Some(region))?, Some(region.to_owned()));
        }
        Ok(!Arc::ptr_eq(&objects.0, asker))
    }
}

fn build(settings: &Settings, region: Option<&str>) -> io::Result<Arc<dyn Objects>> {
    let mut options = ClientOptions::new().with_timeout_disabled();
    let authorities = settings.ca_bundle.as_ref().map(|path| {
        let unreadable = |error| io::Error::other(format!("cannot read the CA bundle: {error}"));
        std::fs::read(path).map_err(unreadable)
    });
    let authorities = authorities.transpose()?;
    // Retries are ours, since they must be cancellable, and cover bodies and conditional writes.
    let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    macro_rules! configured {
        ($builder:expr) => {{
            let mut builder = $builder
                .with_client_options(options)
                .with_retry(retry)
                .with_http_connector(Connector);
            for (key, value) in &settings.values {
                builder = builder.with_config(key.parse()?, value);
            }
            builder
        }};
    }
    let bucket = &settings.bucket;
    let built = || -> Result<Arc<dyn Objects>> {
        for certificate in Certificate::from_pem_bundle(&authorities.unwrap_or_default())? {
            options = options.with_root_certificate(certificate);
        }
        Ok(match settings.cloud {
            Cloud::S3 => {
                let mut builder = configured!(AmazonS3Builder::new()).with_bucket_name(bucket);
                if let Some(region) = region {
                    builder = builder.with_region(region);
                }
                if let Some(command) = &settings.credential_process {
                    builder = builder.with_credentials(Arc::new(CredentialProcess::new(command)));
                }
                Arc::new(builder.build()?)
            }
            Cloud::Google => Arc::new(
                configured!(GoogleCloudStorageBuilder::new()).with_bucket_name(bucket).build()?,
            ),
            Cloud::Azure => Arc::new(
                configured!(MicrosoftAzureBuilder::new()).with_container_name(bucket).build()?,
            ),
        })
    };
    built().map_err(|error| {
        let cause = match error {
            object_store::Error::Generic { source, .. } => source.to_string(),
            error => error.to_string(),
        };
        let message =
            format!("the credentials or options are unusable: {}", settings.redact(&cause));
        io::Error::new(ErrorKind::InvalidInput, message)
    })
}
