package contract

import (
	"cmp"
	"fmt"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"example.com/millrace/handlers"
)

type openAPI struct {
	Version    string                         `json:"openapi"`
	Info       info                           `json:"info"`
	Paths      map[string]map[string]endpoint `json:"paths"` // by method
	Components struct {
		Responses       map[string]response          `json:"responses"`
		SecuritySchemes map[string]map[string]string `json:"securitySchemes"`
	} `json:"components"`
}

type endpoint struct {
	Tags       []string              `json:"tags"`
	Security   []map[string][]string `json:"security"`
	Needs      []string              `json:"x-needs,omitempty"`    // what else a request must have
	Subpaths   bool                  `json:"x-subpaths,omitempty"` // It also serves the paths below its own.
	Parameters []parameter           `json:"parameters,omitempty"`
	Request    *request              `json:"requestBody,omitempty"`
	Responses  map[string]response   `json:"responses"`
}

type parameter struct {
	Name        string  `json:"name"`
	In          string  `json:"in"`
	Description string  `json:"description,omitempty"`
	Required    bool    `json:"required"`
	Schema      *schema `json:"schema"`
}

type request struct {
	Required bool    `json:"required"`
	Content  content `json:"content"`
}

type response struct {
	Ref         string  `json:"$ref,omitempty"`
	Description string  `json:"description,omitempty"`
	Content     content `json:"content,omitempty"`
}

// content holds a body's schema under its media type.
type content map[string]struct {
	Schema *schema `json:"schema"`
}

// anySuccess is the status of a route that chooses its own.
const anySuccess = "2XX"

var problems = map[string]string{
	"400":     "The request is malformed or invalid, or it lacks its Idempotency-Key.",
	"401":     "The token or the signature was not accepted.",
	"409":     "A request with this Idempotency-Key is still running, or a webhook's id is known with other content.",
	"410":     "The request was answered before, and that answer has been erased.",
	"413":     "The body is larger than 1 MiB.",
	"422":     "The request cannot be carried out, or its Idempotency-Key was used for another.",
	"500":     "The service is at fault. Nothing was changed.",
	"503":     "The service is busy, or something that it needs is away. Repeat the request as it is, after Retry-After.",
	"default": "A problem of the route's own, such as 404.",
}

// OpenAPI returns the service's routes as OpenAPI 3.1.
func (s Service) OpenAPI() ([]byte, error) {
	document := openAPI{Version: "3.1.0", Info: s.info(), Paths: map[string]map[string]endpoint{}}
	document.Components.SecuritySchemes = map[string]map[string]string{"token": {"type": "http", "scheme": "bearer"}}
	document.Components.Responses = map[string]response{}
	problem := object(map[string]*schema{"title": text(), "status": {Type: "integer"}, "detail": text()})
	for status, about := range problems {
		document.Components.Responses[status] = response{Description: about, Content: content{"application/problem+json": {problem}}}
	}
	for _, m := range s.Modules {
		for _, route := range m.Routes {
			path, e, err := s.describeRoute(route)
			if err != nil {
				return nil, fmt.Errorf("route %s %s: %w", route.Method, route.Path, err)
			}
			if document.Paths[path] == nil {
				document.Paths[path] = map[string]endpoint{}
			}
			if auth := route.Options.Auth; auth != nil {
				name, scheme := securityScheme(*auth)
				document.Components.SecuritySchemes[name] = scheme
			}
			e.Tags = []string{m.Name}
			document.Paths[path][methodKey(route.Method)] = e
		}
	}
	return indented(document)
}

var wildcard = regexp.MustCompile(`\{(\w+)}`)

func (s Service) describeRoute(route handlers.Route) (path string, e endpoint, err error) {
	host, path, _ := strings.Cut(route.Path, "/")
	if host != "" && !s.coarse {
		e.Needs = append(e.Needs, "the host "+host)
	}
	e.Subpaths = (strings.HasSuffix(route.Path, "/") || strings.HasSuffix(route.Path, "...}")) && !s.coarse
	if route.Endpoint.Verify != nil && !s.coarse {
		e.Needs = append(e.Needs, "a signature")
	}
	path = "/" + strings.NewReplacer("{$}", "", "...}", "}").Replace(path)
	for _, match := range wildcard.FindAllStringSubmatch(path, -1) {
		e.Parameters = append(e.Parameters, parameter{Name: match[1], In: "path", Required: true, Schema: text()})
	}

	statuses := []string{"500", "503", "default"}
	switch {
	case route.Endpoint.Verify != nil:
		statuses = append(statuses, "400", "401", "409", "413", "422")
	case !slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions}, route.Method):
		statuses = append(statuses, "400", "409", "410", "413", "422")
		e.Parameters = append(e.Parameters, parameter{
			Name: "Idempotency-Key", In: "header", Required: true,
			Description: "A new one for each request, and the same one for each repeat of it.",
			Schema:      &schema{Type: "string", MinLength: new(1), MaxLength: new(255)},
		})
	}
	for _, p := range route.Options.Parameters {
		in := "query"
		if p.InHeader {
			in = "header"
		}
		if p.Required {
			statuses = append(statuses, "400")
		}
		e.Parameters = append(e.Parameters, parameter{Name: p.Name, In: in, Description: p.Description, Required: p.Required, Schema: text()})
	}
	e.Security = []map[string][]string{}
	if all := credentialsOf(route); len(all) > 0 {
		statuses = append(statuses, "401")
		e.Security = append(e.Security, all)
	}
	e.Responses = map[string]response{}
	for _, status := range statuses {
		e.Responses[status] = response{Ref: "#/components/responses/" + status}
	}
	err = s.addBodies(&e, route)
	return path, e, err
}

// credentialsOf names all the security schemes that a request must satisfy.
func credentialsOf(route handlers.Route) map[string][]string {
	all := map[string][]string{}
	if !route.Options.NoAPIToken {
		all["token"] = []string{}
	}
	if auth := route.Options.Auth; auth != nil {
		name, _ := securityScheme(*auth)
		all[name] = []string{}
	}
	return all
}

var notForNames = regexp.MustCompile(`[^\w.-]`)

func securityScheme(auth handlers.Auth) (name string, scheme map[string]string) {
	switch {
	case auth.Header != "":
		name, scheme = "header."+auth.Header, map[string]string{"type": "apiKey", "in": "header", "name": auth.Header}
	case auth.Cookie != "":
		name, scheme = "cookie."+auth.Cookie, map[string]string{"type": "apiKey", "in": "cookie", "name": auth.Cookie}
	default:
		kind := strings.ToLower(cmp.Or(auth.Scheme, "bearer"))
		name, scheme = "http."+kind, map[string]string{"type": "http", "scheme": kind}
	}
	return notForNames.ReplaceAllString(name, "_"), scheme
}

// anyBytes is a body that is not JSON.
var anyBytes = content{"*/*": {&schema{}}}

func (s Service) addBodies(e *endpoint, route handlers.Route) error {
	if in := route.Endpoint.In; in == reflect.TypeFor[handlers.RawBody]() {
		e.Request = &request{true, anyBytes}
	} else if in != nil {
		body, err := s.schemaOf(in, receive, byAddress)
		if err != nil {
			return err
		}
		e.Request = &request{true, content{plainJSON: {body}}}
	}
	success := response{Description: "It has succeeded."}
	if out := route.Endpoint.Out; out == reflect.TypeFor[[]byte]() && route.Endpoint.Status == 0 { // It is a Reply.
		success.Content = anyBytes
	} else if out != nil {
		body, err := s.schemaOf(out, send, byValue)
		if err != nil {
			return err
		}
		success.Content = content{plainJSON: {body}}
	}
	status := anySuccess
	if route.Endpoint.Status != 0 {
		status = strconv.Itoa(route.Endpoint.Status)
	}
	e.Responses[status] = success
	return nil
}

// methodKey makes an extension of a method that OpenAPI does not know.
func methodKey(method string) string {
	method = strings.ToLower(method)
	if slices.Contains(strings.Fields("get put post delete options head patch trace"), method) {
		return method
	}
	return "x-" + method
}

// readRoutes lists each route's request and its answer.
func readRoutes(root node, shapes *shapeReader) (terms []term, err error) {
	paths := root.get("paths")
	if !paths.isObject() {
		return nil, fmt.Errorf("the value at %s must be an object", paths)
	}
	body := func(holder node) *shape {
		resolved, err := holder.resolve()
		if err != nil {
			return &shape{unreadable: err.Error()}
		}
		if schema := resolved.get("content", plainJSON, "schema"); schema.exists() {
			return shapes.shapeOf(schema)
		}
		return nil
	}
	for _, path := range paths.keys() {
		methods, err := members(paths.get(path))
		if err != nil {
			return nil, err
		}
		for _, method := range methods.keys() {
			e := methods.get(method)
			if !e.isObject() { // It is the path's summary, or the like.
				continue
			}
			route := "route " + strings.ToUpper(strings.TrimPrefix(method, "x-")) + " " + wildcard.ReplaceAllString(path, "{}")
			needs, err := needsOf(e)
			if err != nil {
				return nil, err
			}
			terms = append(terms, term{
				direction: receive, place: route, name: "request", byMillrace: true,
				payload: body(e.get("requestBody")), needs: needs, subpaths: e.get("x-subpaths").value == true,
			})
			for _, status := range e.get("responses").keys() {
				if strings.HasPrefix(status, "2") {
					terms = append(terms, term{
						direction: send, place: route, name: "answer", byMillrace: true,
						payload: body(e.get("responses", status)), status: status,
					})
				}
			}
		}
	}
	return terms, nil
}

// needsOf lists what a request must have.
func needsOf(endpoint node) ([]string, error) {
	needs := endpoint.get("x-needs").texts()
	if endpoint.get("requestBody").exists() {
		needs = append(needs, "a body")
	}
	for _, schemes := range endpoint.get("security").list() {
		for _, name := range schemes.keys() {
			if name == "token" {
				needs = append(needs, "a token")
			} else {
				needs = append(needs, "the credentials "+name)
			}
		}
	}
	for _, p := range endpoint.get("parameters").list() {
		p, err := members(p)
		if err != nil {
			return nil, err
		}
		if in := p.get("in").text(); in != "path" && p.get("required").value == true {
			needs = append(needs, "the "+in+" "+p.get("name").text())
		}
	}
	return needs, nil
}
