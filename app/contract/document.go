package contract

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// Document is a contract that has been read: one that this package has printed, or AsyncAPI from any other tool.
type Document struct {
	Service string

	// ByMillrace says that the contract command has printed it.
	ByMillrace bool

	root   node
	routes bool
	coarse bool // It is Millrace's, and has no x-revision.
	terms  []term
	unread []string // why some of its operations are not among the terms
}

// term is one body that a service reads or writes.
type term struct {
	owner       string // the operation
	direction   direction
	place, name string // as a failure names them, such as "topic orders" and "type OrderPlaced"
	payload     *shape // nil if there is no body
	byMillrace  bool
	coarse      bool // as its document is

	// These are for an event.
	topics      []topic  // what its channel's address may be
	types       []string // the names under which it is sent or taken; none if the document gives none
	ignores     []string
	format      string // "" if the document does not show one
	exactType   bool   // Its type stands in a flat event or a CloudEvent, where a class's last part does not match.
	identified  bool   // The document shows where its id and its type travel.
	contentType string
	headers     *shape
	ownStruct   *shape // as in [Service.withStructs], or nil
	orderingKey string

	// These are for a route.
	needs    []string // what a request must have, as in "a token"
	subpaths bool
	status   string
}

// Read takes a document in JSON or YAML. Its references to other files start from the working folder.
func Read(from io.Reader) (Document, error) { return read("", from) }

// ReadFile is [Read] for a file, whose references start from its own folder. Its errors name the file.
func ReadFile(path string) (Document, error) {
	opened, err := os.Open(path)
	if err != nil {
		return Document{}, fmt.Errorf("%s: %w", path, withoutPath(err))
	}
	defer opened.Close()
	d, err := read(filepath.Clean(path), opened)
	if err != nil {
		return d, fmt.Errorf("%s: %w", path, err)
	}
	return d, nil
}

func read(path string, from io.Reader) (d Document, err error) {
	f, err := (&source{files: map[string]*file{}}).add(path, "", from)
	if err != nil {
		return d, err
	}
	root := node{value: f.root, file: f}
	d = Document{
		Service:    root.get("info", "title").text(),
		ByMillrace: root.get("info", "x-generator").text() == generator,
		root:       root,
		routes:     root.get("openapi").exists(),
	}
	d.coarse = d.ByMillrace && !root.get("info", revisionKey).exists()
	shapes := &shapeReader{byMillrace: d.ByMillrace, read: map[string]*shape{}}

	version := root.get("asyncapi").text()
	major, _, _ := strings.Cut(version, ".")
	switch {
	case !root.exists():
		return d, errors.New("it is empty")
	case d.routes && !d.ByMillrace:
		return d, errors.New("it is OpenAPI that the contract command has not printed; of another service, give its AsyncAPI document")
	case !d.routes && version == "":
		return d, errors.New(`it is not a contract: it has no field "asyncapi" at its top`)
	case !d.routes && major != "2" && major != "3":
		return d, fmt.Errorf("it is AsyncAPI %s, and only versions 2 and 3 are read", version)
	case d.Service == "":
		return d, errors.New("it has no #/info/title, which tells whose it is")
	case d.routes:
		d.terms, err = readRoutes(root, shapes)
	default:
		r := eventReader{shapes: shapes, root: root, version2: major == "2"}
		err = r.readAll()
		d.terms, d.unread = r.terms, r.unread
	}
	for i := range d.terms {
		d.terms[i].coarse = d.coarse
	}
	return d, err
}

// Command returns the command that prints a document of this kind.
func (d Document) Command() string {
	if d.routes {
		return "contract --openapi"
	}
	return "contract"
}

// members resolves a node that must be an object, if it is there at all.
func members(n node) (node, error) {
	n, err := n.resolve()
	if err == nil && n.exists() && !n.isObject() {
		err = fmt.Errorf("the value at %s must be an object", n)
	}
	return n, err
}
