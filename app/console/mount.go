package console

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"
)

// baseOf returns what begins each of the console's links.
func baseOf(mount string) (string, error) {
	base := strings.TrimSuffix(mount, "/")
	if base != "" && (base == "/" || base != path.Clean("/"+base)) {
		return "", fmt.Errorf("the console's Path is %q; give a plain path that begins with a slash, like /ops/", mount)
	}
	return (&url.URL{Path: base}).EscapedPath(), nil
}

// withWholePath gives a request the path that the browser asked for, whatever a router has cut from it.
// So the routes, and the redirects that [http.ServeMux] makes by itself, are the same however the console is mounted.
func (c *Console) withWholePath(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked, err := url.ParseRequestURI(r.RequestURI)
		if err != nil { // The request was made in this process.
			asked = r.URL
		}
		if !c.isInside(asked) || c.base == "" && asked.Path != r.URL.Path {
			const text = "The console is not mounted where it expects. Set console.Config.Path to the path that it has on this server."
			http.Error(w, text, http.StatusInternalServerError)
			return
		}
		r = r.Clone(r.Context())
		r.URL.Path, r.URL.RawPath = asked.Path, asked.RawPath
		next.ServeHTTP(w, r)
	})
}

func (c *Console) isInside(address *url.URL) bool {
	return strings.HasPrefix((&url.URL{Path: address.Path}).EscapedPath()+"/", c.base+"/")
}

// pageOf returns a request's path from the console's own on, such as /actions.
func (c *Console) pageOf(r *http.Request) string {
	return strings.TrimPrefix((&url.URL{Path: r.URL.Path}).EscapedPath(), c.base)
}
