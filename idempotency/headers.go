package idempotency

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

// A route that does not name its callers may tell them apart by any header. So a repeat must have every
// header unchanged, except those below, which are known to describe the request or its way and not who
// makes it. A header that is missing here gets a repeat refused. One too many could give an answer away.
var (
	incidentalNames = strings.Fields(`
		accept accept-charset accept-encoding accept-language cache-control connection content-digest content-encoding
		content-language content-length content-md5 content-type date dnt expect if-match if-modified-since if-none-match
		if-range if-unmodified-since keep-alive pragma priority referer sec-gpc te x-requested-with

		akamai-origin-hop cdn-loop cf-connecting-ip cf-connecting-ipv6 cf-ipcountry cf-ray cf-visitor
		cloudfront-forwarded-proto fastly-client-ip fastly-ff fastly-ssl fly-client-ip fly-forwarded-port fly-forwarded-proto
		fly-forwarded-ssl fly-region forwarded true-client-ip via x-amz-cf-id x-azure-clientip x-azure-fdid x-azure-ref
		x-azure-requestchain x-azure-socketip x-client-ip x-envoy-decorator-operation x-envoy-expected-rq-timeout-ms
		x-envoy-external-address x-envoy-internal x-envoy-is-timeout-retry x-forwarded-for x-forwarded-host
		x-forwarded-port x-forwarded-proto x-forwarded-scheme x-forwarded-server x-forwarded-ssl x-original-forwarded-for
		x-real-ip x-request-start x-timer x-varnish x-vercel-forwarded-for x-vercel-id

		b3 baggage elastic-apm-traceparent grpc-trace-bin newrelic request-context sentry-trace traceparent tracestate
		x-cloud-trace-context x-ot-span-context

		amz-sdk-request postman-token request-start-time`)

	// These belong to browsers, tracers and CDNs, for what they say of the client's software, the trace and the place.
	incidentalPrefixes = []string{"sec-ch-", "sec-fetch-", "x-b3-", "x-datadog-", "cloudfront-is-", "cloudfront-viewer-", "x-vercel-ip-"}

	// incidentalEnding matches the last words of a name that says it numbers, times or counts requests, as X-Ms-Client-Request-Id does.
	incidentalEnding = regexp.MustCompile(`(^|-)((request|correlation|invocation|trace|span)-?id|` +
		`(retry|attempt)(-count|-number)?|attempts|request-time|timestamp|timeout|deadline|nonce)$`)

	// identifying matches the names of headers in which clients and gateways say who is asking.
	identifying = regexp.MustCompile(`auth|cookie|token|key|secret|passw|credential|session|signature|cert|jwt|oidc|` +
		`user|email|login|identity|principal|subject|caller|actor|consumer|client-?(id|dn)|app-?id|` +
		`tenant|account|customer|merchant|shop|org|workspace|project|team`)
)

func isIncidental(name string) bool {
	name = strings.ToLower(name)
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	switch {
	case strings.HasSuffix(name, "idempotency-key"), strings.HasSuffix(name, "user-agent"):
		return true
	case slices.Contains(incidentalNames, name), slices.ContainsFunc(incidentalPrefixes, hasPrefix):
		return true
	}
	return incidentalEnding.MatchString(name) && !identifying.MatchString(name)
}

// comparedHeaders returns what a repeat must have unchanged: the request's credentials, and
// any other headers that might be some. Hashes of the two are stored, so their form must not change.
func comparedHeaders(r *http.Request) (credentials, unknown string) {
	var named, others strings.Builder
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		shared := name == "Authorization" && r.Context().Value(sharedTokenKey{}) != nil
		switch {
		case shared, isIncidental(name):
		case identifying.MatchString(strings.ToLower(name)):
			fmt.Fprintf(&named, "%s %q\n", name, r.Header[name])
		default:
			fmt.Fprintf(&others, "%s %q\n", name, r.Header[name])
		}
	}
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		named.Write(r.TLS.PeerCertificates[0].Raw)
	}
	return named.String(), others.String()
}
