package confluent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/sr"
	"golang.org/x/sync/singleflight"

	"example.com/millrace/pubsub/event"
)

// maxReferences bounds the schemas that one schema may import, directly or not.
const maxReferences = 200

// registry fetches each schema once, since an id never changes its meaning.
type registry struct {
	client   *sr.Client
	fetching singleflight.Group
	codecs   sync.Map // by id or GUID
}

func newRegistry(rawURL string) (*registry, error) {
	u, err := url.Parse(strings.TrimSpace(rawURL))
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("the format confluent needs SCHEMA_REGISTRY_URL, like https://user:password@registry:8081")
	}
	var options []sr.ClientOpt
	if u.User != nil {
		password, _ := u.User.Password()
		options = append(options, sr.BasicAuth(u.User.Username(), password))
		u.User = nil // Errors quote the URL.
	}
	client, err := sr.NewClient(append(options, sr.URLs(u.String()))...)
	return &registry{client: client}, err
}

// schema returns the schema with the GUID, or if that is empty the one with the id.
func (r *registry) schema(ctx context.Context, id int, guid string) (codec, error) {
	name := "schema " + cmp.Or(guid, strconv.Itoa(id))
	if known, ok := r.codecs.Load(name); ok {
		return known.(codec), nil
	}
	shared := context.WithoutCancel(ctx) // Others wait for the same answer. The client has a timeout.
	fetched := r.fetching.DoChan(name, func() (_ any, err error) {
		var found sr.SubjectSchema
		if guid != "" {
			found, err = r.client.SchemaByGUID(shared, guid)
		} else {
			found.Schema, err = r.client.SchemaByID(shared, id)
		}
		if err != nil {
			return nil, explain(name, err)
		}
		c, err := r.compile(shared, name, found.Schema)
		if err == nil {
			r.codecs.Store(name, c)
		}
		return c, err
	})
	select {
	case result := <-fetched:
		c, _ := result.Val.(codec)
		return c, result.Err
	case <-ctx.Done():
		return nil, explain(name, ctx.Err())
	}
}

func (r *registry) latest(ctx context.Context, subject string) (writer, error) {
	const latestVersion = -1
	found, err := r.client.SchemaByVersion(ctx, subject, latestVersion)
	if err != nil {
		return writer{}, explain("subject "+subject, err)
	}
	c, err := r.compile(ctx, "subject "+subject, found.Schema)
	return writer{found.ID, c}, err
}

// source is a schema's text, under the name by which another imports it.
type source struct{ name, text string }

func (r *registry) compile(ctx context.Context, name string, schema sr.Schema) (c codec, err error) {
	var imports []source
	if schema.Type != sr.TypeJSON {
		if err := r.fetchImports(ctx, schema, map[string]bool{}, &imports); err != nil {
			return nil, err
		}
	}
	switch schema.Type {
	case sr.TypeProtobuf:
		c, err = compileProtobuf(ctx, schema.Schema, imports)
	case sr.TypeJSON:
		c, err = compileJSON(schema.Schema)
	default:
		c, err = compileAvro(schema.Schema, imports)
	}
	if err != nil {
		return nil, fmt.Errorf("%s cannot be used: %w", name, err)
	}
	return c, nil
}

// fetchImports lists each import after its own imports.
func (r *registry) fetchImports(ctx context.Context, schema sr.Schema, seen map[string]bool, imports *[]source) error {
	for _, reference := range schema.References {
		if seen[reference.Name] {
			continue
		}
		seen[reference.Name] = true
		if len(seen) > maxReferences {
			return fmt.Errorf("the schema has more than %d references", maxReferences)
		}
		found, err := r.client.SchemaByVersion(ctx, reference.Subject, reference.Version)
		if err != nil {
			return explain(fmt.Sprintf("version %d of the subject %s", reference.Version, reference.Subject), err)
		}
		if err := r.fetchImports(ctx, found.Schema, seen, imports); err != nil {
			return err
		}
		*imports = append(*imports, source{reference.Name, found.Schema.Schema})
	}
	return nil
}

// check asks for a schema, which needs no more permission than reading a message does.
func (r *registry) check(ctx context.Context) error {
	if _, err := r.schema(ctx, 1, ""); errors.Is(err, event.ErrUnavailable) {
		return err
	}
	return nil
}

// explain takes all but "not found" for an outage. Wrong credentials are no message's fault either.
func explain(wanted string, err error) error {
	reply, answered := errors.AsType[*sr.ResponseError](err)
	switch {
	case !answered:
		return fmt.Errorf("SCHEMA_REGISTRY_URL is %w: %w", event.ErrUnavailable, err)
	case reply.StatusCode == http.StatusNotFound:
		return fmt.Errorf("the schema registry has no %s", wanted)
	}
	return fmt.Errorf("SCHEMA_REGISTRY_URL is %w: it answered %d %s",
		event.ErrUnavailable, reply.StatusCode, http.StatusText(reply.StatusCode))
}
