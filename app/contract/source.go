package contract

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/go-openapi/jsonpointer"
	"go.yaml.in/yaml/v3"

	"example.com/millrace/app/internal/input"
)

// source is a document with the local files that it refers to.
type source struct {
	files  map[string]*file // by path
	remote []string         // the references that were not followed
}

type file struct {
	source *source
	path   string // "" for a document that came from a stream, whose references start from the working folder
	name   string // as a message names it: "" for the document itself
	root   any
}

// node is a JSON value, and where it stands. One that is absent has a nil value.
type node struct {
	value   any
	file    *file
	pointer string

	// scope is the schema around this node that has an $id or definitions. Its references may start from there.
	scope *node
}

var errRemote = errors.New("it is not a local file, and is never fetched")

func (s *source) add(path, name string, from io.Reader) (*file, error) {
	text, err := input.Read(from, 64<<20)
	if err != nil {
		return nil, withoutPath(err)
	}
	f := &file{source: s, path: path, name: name}
	if f.root, err = parse(text); err != nil {
		return nil, err
	}
	s.files[path] = f
	return f, nil
}

func (s *source) open(path string) (*file, error) {
	if f := s.files[path]; f != nil {
		return f, nil
	}
	about, err := os.Stat(path)
	if err != nil {
		return nil, withoutPath(err)
	}
	if !about.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	opened, err := os.Open(path)
	if err != nil {
		return nil, withoutPath(err)
	}
	defer opened.Close()
	return s.add(path, path, opened)
}

// withoutPath is for an error whose file the caller names.
func withoutPath(err error) error {
	if ofPath, ok := errors.AsType[*fs.PathError](err); ok {
		return ofPath.Err
	}
	return err
}

// parse reads JSON or YAML into the values of package json. JSON has its own parser, since YAML's refuses some of its escapes.
func parse(text []byte) (value any, err error) {
	if !json.Valid(text) {
		if text, err = yamlToJSON(text); err != nil {
			cause := strings.NewReplacer("yaml: unmarshal errors:\n  ", "", "yaml: ", "", "\n ", ";").Replace(err.Error())
			return nil, fmt.Errorf("it is neither JSON nor YAML: %s", cause)
		}
	}
	if json.Unmarshal(text, &value) != nil {
		return nil, errors.New("it has a number that is too large, or is nested too deeply")
	}
	return value, nil
}

func yamlToJSON(text []byte) ([]byte, error) {
	var value any
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var tree yaml.Node
		if err := decoder.Decode(&tree); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		keepAsText(&tree)
		var next any
		if err := tree.Decode(&next); err != nil {
			return nil, err
		}
		if next == nil {
			continue
		}
		if value != nil {
			return nil, fmt.Errorf("line %d: a second document begins; give each a file of its own", tree.Line)
		}
		value = next
	}
	converted, err := json.Marshal(value)
	if err != nil {
		return nil, errors.New("it has a key or a number that JSON cannot hold, such as .inf")
	}
	return converted, nil
}

// keepAsText stops keys such as 200, and values such as 2026-01-02, from becoming what JSON does not have.
func keepAsText(n *yaml.Node) {
	for i, child := range n.Content {
		isKey := n.Kind == yaml.MappingNode && i%2 == 0 && child.Tag != "!!merge"
		if child.Kind == yaml.ScalarNode && (isKey || child.Tag == "!!timestamp") {
			child.Tag = "!!str"
		}
		keepAsText(child)
	}
}

// String gives the node's place, as a reference to it would.
func (n node) String() string { return n.file.name + "#" + n.pointer }

func (n node) child(key string, value any) node {
	return node{value, n.file, n.pointer + "/" + jsonpointer.Escape(key), n.scope}
}

// get goes down through objects.
func (n node) get(keys ...string) node {
	for _, key := range keys {
		members, _ := n.value.(map[string]any)
		n = n.child(key, members[key])
	}
	return n
}

func (n node) exists() bool { return n.value != nil }

func (n node) isObject() bool {
	_, ok := n.value.(map[string]any)
	return ok
}

func (n node) isList() bool {
	_, ok := n.value.([]any)
	return ok
}

// keys lists an object's keys in order.
func (n node) keys() []string {
	members, _ := n.value.(map[string]any)
	return slices.Sorted(maps.Keys(members))
}

func (n node) list() (items []node) {
	values, _ := n.value.([]any)
	for i, value := range values {
		items = append(items, n.child(strconv.Itoa(i), value))
	}
	return items
}

// text also takes a number, since YAML makes one of a name such as 2.6.
func (n node) text() string {
	switch value := n.value.(type) {
	case string:
		return value
	case float64:
		return strconv.FormatFloat(value, 'f', -1, 64)
	}
	return ""
}

func (n node) texts() (texts []string) {
	for _, item := range n.list() {
		texts = append(texts, item.text())
	}
	return texts
}

// lastKey returns the key under which the node stands.
func (n node) lastKey() string {
	return jsonpointer.Unescape(n.pointer[strings.LastIndex(n.pointer, "/")+1:])
}

// resolve follows references until it comes to a node that is none.
func (n node) resolve() (_ node, err error) {
	seen := map[string]bool{}
	for n.get("$ref").exists() {
		if seen[n.String()] {
			return n, fmt.Errorf("the reference at %s leads back to itself", n)
		}
		seen[n.String()] = true
		if n, err = n.follow(); err != nil {
			return n, err
		}
	}
	return n, nil
}

// follow returns what the node's $ref points to.
func (n node) follow() (node, error) {
	ref := n.get("$ref").text()
	target, err := n.find(ref)
	if errors.Is(err, errRemote) {
		n.file.source.remote = append(n.file.source.remote, ref)
	}
	if err != nil {
		return n, fmt.Errorf("the reference %q at %s was not followed: %w", ref, n, err)
	}
	return target, nil
}

func (n node) find(ref string) (node, error) {
	address, err := url.Parse(ref)
	if err != nil || ref == "" {
		return n, errors.New("it is not a URI")
	}
	if address.Scheme != "" && address.Scheme != "file" || address.Host != "" || address.Opaque != "" {
		return n, errRemote
	}
	pointer, err := jsonpointer.New(address.Fragment)
	if err != nil {
		return n, errors.New("what follows its # is not a JSON pointer, such as #/components/schemas/Order")
	}

	f := n.file
	if path := filepath.FromSlash(address.Path); path != "" {
		if !filepath.IsAbs(path) {
			path = filepath.Join(filepath.Dir(f.path), path)
		}
		if f, err = f.source.open(path); err != nil {
			return n, fmt.Errorf("%s: %w", path, err)
		}
	} else if n.scope != nil {
		if value, _, err := pointer.Get(n.scope.value); err == nil {
			return node{value, f, n.scope.pointer + address.Fragment, n.scope}, nil
		}
	}
	value, _, err := pointer.Get(f.root)
	if err != nil || value == nil {
		return n, errors.New("there is nothing at that place")
	}
	return node{value: value, file: f, pointer: address.Fragment}, nil
}
