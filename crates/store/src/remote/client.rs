//! Builds the `object_store` client of a bucket.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{Certificate, ClientOptions, ObjectStore, Result, RetryConfig};
use rustix::process::{Resource, getrlimit};
use tracing::{debug, info};

use super::address::Cloud;
use super::blob_deleter::BlobDeleter;
use super::credentials::{Cached, aws, google};
use super::settings::Settings;
use super::stragglers::Stragglers;
use super::throttle::Throttle;
use super::transport::{Connector, lazy_client};
use super::window::Window;
use crate::sync::Mutex;

/// The windows start at these sizes. A slow link must carry that many uploads without a stall.
const FIRST_UPLOADS: usize = 32;
const FIRST_DOWNLOADS: usize = 64;
/// Bytes a second. An upload shows its progress in large steps, so at half this rate it would be
/// close to looking stalled.
const LEAST_UPLOAD_RATE: f64 = 32e3;
/// So many requests may be in flight even if few more files may be open.
const FEWEST_CONNECTIONS: usize = 4;

type Credential = Arc<dyn Any + Send + Sync>;

/// The calls that all three clouds have.
#[async_trait]
pub(super) trait Objects: ObjectStore + MultipartStore + PaginatedListStore {
    /// Fetches new credentials, unless those at hand are still good.
    async fn credential(&self) -> Result<Credential>;
}

macro_rules! objects {
    ($($store:ty),*) => {$(
        #[async_trait]
        impl Objects for $store {
            async fn credential(&self) -> Result<Credential> {
                Ok(self.credentials().get_credential().await?)
            }
        }
    )*};
}

objects!(AmazonS3, GoogleCloudStorage, MicrosoftAzure);

/// A client for a bucket in one region.
pub(super) struct Connection {
    objects: Box<dyn Objects>,
    pub blob_deleter: Option<BlobDeleter>,
    /// Whether it leads to a region that S3 named.
    is_redirected: bool,
    /// The credential that was used last. A different one means that it has been renewed.
    credential: Mutex<Option<Credential>>,
}

impl Deref for Connection {
    type Target = dyn Objects;

    fn deref(&self) -> &Self::Target {
        &*self.objects
    }
}

impl Connection {
    pub async fn log_in(&self, settings: &Settings) -> Result<()> {
        let new = self.objects.credential().await?;
        let old = self.credential.lock().replace(Arc::clone(&new));
        match old {
            None => debug!("{settings}: found credentials"),
            Some(old) if !Arc::ptr_eq(&old, &new) => debug!("{settings}: renewed the credentials"),
            Some(_) => {}
        }
        Ok(())
    }
}

pub(super) struct Client {
    connection: Mutex<Arc<Connection>>,
    pub has_answered: AtomicBool,
    pub throttle: Throttle,
    pub uploads: Direction,
    pub downloads: Direction,
}

/// The large transfers to a service, or those from it.
pub(super) struct Direction {
    pub window: Arc<Window>,
    pub stragglers: Stragglers,
}

/// Half of the files that the process may still open. The program needs the others.
fn spare_descriptors() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count);
    limit.saturating_sub(open) / 2
}

impl Client {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let connection = Mutex::new(connect(settings, None)?);
        let most = spare_descriptors().max(FEWEST_CONNECTIONS).min(settings.max_connections);
        let direction = |first, least_rate| Direction {
            window: Window::new(first, most, least_rate),
            stragglers: Stragglers::default(),
        };
        Ok(Self {
            connection,
            has_answered: AtomicBool::new(false),
            throttle: Throttle::new(most),
            uploads: direction(FIRST_UPLOADS, LEAST_UPLOAD_RATE),
            downloads: direction(FIRST_DOWNLOADS, 0.0),
        })
    }

    pub fn connection(&self) -> Arc<Connection> {
        Arc::clone(&self.connection.lock())
    }

    /// Goes to the region that S3 named in its reply on `used`, unless the user's options name one.
    /// Returns whether to ask again.
    pub fn redirect(
        &self,
        region: &str,
        used: &Arc<Connection>,
        settings: &Settings,
    ) -> io::Result<bool> {
        let mut current = self.connection.lock();
        if current.is_redirected || settings.cloud != Cloud::S3 || settings.is_region_fixed {
            return Ok(!Arc::ptr_eq(&current, used));
        }
        *current = connect(settings, Some(region))?;
        drop(current);
        info!("{settings}: the bucket is in the region {region}, so requests go there");
        Ok(true)
    }
}

fn connect(settings: &Settings, region: Option<&str>) -> io::Result<Arc<Connection>> {
    let authorities = settings.ca_bundle.as_ref().map(std::fs::read).transpose();
    let authorities = authorities
        .map_err(|error| io::Error::other(format!("cannot read the CA bundle: {error}")))?;
    build(settings, region, &authorities.unwrap_or_default()).map(Arc::new).map_err(|error| {
        let cause = match error {
            object_store::Error::Generic { source, .. } => source.to_string(),
            error => error.to_string(),
        };
        let message =
            format!("the credentials or options are unusable: {}", settings.redact(&cause));
        io::Error::new(ErrorKind::InvalidInput, message)
    })
}

fn build(settings: &Settings, region: Option<&str>, authorities: &[u8]) -> Result<Connection> {
    let mut options = ClientOptions::new().with_timeout_disabled();
    for certificate in Certificate::from_pem_bundle(authorities)? {
        options = options.with_root_certificate(certificate);
    }
    // For the requests that the library cannot make.
    let mut own_options = options.clone();
    for (key, value) in &settings.values {
        if let Ok(key) = key.parse() {
            own_options = own_options.with_config(key, value);
        }
    }
    let http = lazy_client(own_options.with_allow_http(true));
    macro_rules! configured {
        ($builder:expr) => {{
            // Retries are ours, since they must be cancellable, and cover bodies and conditions.
            let mut builder = $builder
                .with_client_options(options)
                .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
                .with_http_connector(Connector);
            for (key, value) in &settings.values {
                builder = builder.with_config(key.parse()?, value);
            }
            builder
        }};
    }
    let bucket = &settings.bucket;
    let mut blob_deleter = None;
    let objects: Box<dyn Objects> = match settings.cloud {
        Cloud::S3 => {
            let mut builder = configured!(AmazonS3Builder::new()).with_bucket_name(bucket);
            if let Some(region) = region {
                builder = builder.with_region(region);
            }
            if let Some(login) = settings.aws_login.clone() {
                builder = builder.with_credentials(Cached::new(aws::Provider { login, http }));
            }
            Box::new(builder.build()?)
        }
        Cloud::Google => {
            let mut builder =
                configured!(GoogleCloudStorageBuilder::new()).with_bucket_name(bucket);
            if let Some(login) = settings.google_login.clone() {
                builder = builder.with_credentials(Cached::new(google::Provider { login, http }));
            }
            Box::new(builder.build()?)
        }
        Cloud::Azure => {
            let builder = configured!(MicrosoftAzureBuilder::new()).with_container_name(bucket);
            let store = builder.build()?;
            blob_deleter = BlobDeleter::new(settings, &store, http);
            Box::new(store)
        }
    };
    let is_redirected = region.is_some();
    Ok(Connection { objects, blob_deleter, is_redirected, credential: Mutex::default() })
}
