//! Settings are resolved here without any request.
