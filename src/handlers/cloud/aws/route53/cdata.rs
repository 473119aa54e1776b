//! The SDK reads a CDATA section as empty text, and moto before 5.2 sends every record's value in one.

use aws_sdk_route53::{
    config::{ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeDeserializationInterceptorContextMut},
    error::BoxError,
};
use aws_sdk_s3::primitives::{ByteStream, SdkBody};
use bytes::Bytes;
use http_body_util::StreamBody;
use hyper::body::Frame;

/// Rewrites the CDATA sections of each answer as escaped text.
#[derive(Debug)]
pub(super) struct ReadCdata;

impl Intercept for ReadCdata {
    fn name(&self) -> &'static str {
        "ReadCdata"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let response = context.response_mut();
        response.headers_mut().remove("content-length");
        let body = ByteStream::new(response.take_body());
        let rewritten = async {
            let xml = String::from_utf8(body.collect().await?.to_vec())?;
            Ok::<_, BoxError>(Frame::data(Bytes::from(escaped(&xml))))
        };
        *response.body_mut() = SdkBody::from_body_1_x(StreamBody::new(futures::stream::once(rewritten)));
        Ok(())
    }
}

fn escaped(mut xml: &str) -> String {
    let mut done = String::with_capacity(xml.len());
    while let Some((before, rest)) = xml.split_once("<![CDATA[")
        && let Some((text, after)) = rest.split_once("]]>")
    {
        done.extend([before, &text.replace('&', "&amp;").replace('<', "&lt;")]);
        xml = after;
    }
    done + xml
}
