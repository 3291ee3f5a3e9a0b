package contract

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// eventReader makes terms of the operations of an AsyncAPI document.
type eventReader struct {
	shapes   *shapeReader
	root     node
	version2 bool

	terms  []term
	unread []string
}

func (r *eventReader) readAll() error {
	section, readOne := "operations", r.readOperation
	if r.version2 {
		section, readOne = "channels", r.readChannelOfVersion2
	}
	all, err := members(r.root.get(section))
	if err != nil {
		return err
	}
	if r.shapes.byMillrace && !all.exists() {
		return fmt.Errorf("it has no %s", all)
	}
	for _, id := range all.keys() {
		if err := readOne(id, all.get(id)); errors.Is(err, errRemote) {
			r.unread = append(r.unread, err.Error())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// readChannelOfVersion2 minds that version 2 speaks for the service's clients: they subscribe to what it sends.
func (r *eventReader) readChannelOfVersion2(address string, channel node) error {
	channel, err := members(channel)
	if err != nil {
		return err
	}
	for _, d := range []direction{send, receive} {
		op, err := members(channel.get(map[direction]string{send: "subscribe", receive: "publish"}[d]))
		if err != nil {
			return err
		}
		if !op.exists() {
			continue
		}
		messages := unkeyed(op.get("message"))
		if m, err := messages[0].resolve(); err == nil && m.get("oneOf").exists() {
			messages = unkeyed(m.get("oneOf").list()...)
		}
		r.add(term{owner: op.String(), direction: d}, address, channel, messages)
	}
	return nil
}

func (r *eventReader) readOperation(id string, op node) error {
	op, err := members(op)
	if err != nil {
		return err
	}
	action := direction(op.get("action").text())
	if action != send && action != receive {
		return fmt.Errorf("the value at %s must be send or receive", op.get("action"))
	}
	if err := r.addUse(term{owner: id, direction: action, ignores: op.get("x-ignores").texts()}, op, op.get("channel")); err != nil {
		return err
	}

	reply, err := members(op.get("reply"))
	if err != nil || !reply.get("channel").exists() {
		return err
	}
	return r.addUse(term{owner: id, direction: action.opposite()}, reply, reply.get("channel"))
}

// addUse adds an operation of version 3, or its reply. One that lists no messages has all of its channel's.
func (r *eventReader) addUse(t term, use, ref node) error {
	channel, err := members(ref)
	if err != nil {
		return err
	}
	if !channel.exists() {
		return fmt.Errorf("there is no channel at %s", ref)
	}
	messages := unkeyed(use.get("messages").list()...)
	if len(messages) == 0 {
		all, err := members(channel.get("messages"))
		if err != nil {
			return err
		}
		for _, key := range all.keys() {
			messages = append(messages, listedMessage{all.get(key), true})
		}
	}
	// A channel with no address goes by its key. If that is not the topic, nothing is compared, and the check fails.
	key := channel.lastKey()
	if named, err := ref.follow(); err == nil {
		key = named.lastKey()
	}
	r.add(t, cmp.Or(channel.get("address").text(), key), channel, messages)
	return nil
}

// listedMessage is a message, or a reference to one, where an operation or a channel lists it.
type listedMessage struct {
	node
	keyed bool // It stands under a key that the document's author chose.
}

func unkeyed(nodes ...node) (messages []listedMessage) {
	for _, n := range nodes {
		messages = append(messages, listedMessage{node: n})
	}
	return messages
}

// add makes the terms of one operation. t has what they share.
func (r *eventReader) add(t term, address string, channel node, messages []listedMessage) {
	t.byMillrace = r.shapes.byMillrace
	t.format = channel.get("x-format").text()
	t.topics = topicsOf(address, channel)
	t.place = "topic " + t.topics[0].address
	if t.byMillrace {
		t.format = cmp.Or(t.format, defaultFormat)
	}
	if len(messages) == 0 {
		messages = unkeyed(channel.get("messages"))
	}

	var nameless []term
	for _, m := range messages {
		for _, t := range r.termsOf(t, m) {
			if len(t.types) == 0 {
				nameless = append(nameless, t)
				continue
			}
			t.name = "type " + t.types[0]
			r.terms = append(r.terms, t)
		}
	}
	if len(nameless) > 0 { // Nothing tells them apart, so they are one message that may be any of them.
		merged := nameless[0]
		merged.name, merged.payload = "a message with no name", &shape{}
		for _, t := range nameless {
			merged.payload.anyOf = append(merged.payload.anyOf, t.payload)
		}
		r.terms = append(r.terms, merged)
	}
}

// topic is a channel's address, or what a binding names in its place.
type topic struct {
	address string
	pattern *regexp.Regexp // with the parameters filled in
}

var parameterOrText = regexp.MustCompile(`\{[^{}]*}|[^{]+|\{`)

func topicsOf(address string, channel node) (topics []topic) {
	binding := func(protocol string) node {
		all, _ := channel.get("bindings").resolve() // One that cannot be followed adds no topic.
		one, _ := all.get(protocol).resolve()
		return one
	}
	addresses := []string{
		cmp.Or(binding("kafka").get("topic").text(), address),
		binding("amqp").get("exchange", "name").text(),
		binding("amqp").get("queue", "name").text(),
	}
	for i, address := range addresses {
		pattern := parameterOrText.ReplaceAllStringFunc(address, func(part string) string {
			if !strings.HasPrefix(part, "{") || !strings.HasSuffix(part, "}") {
				return regexp.QuoteMeta(part)
			}
			parameter, _ := channel.get("parameters", strings.Trim(part, "{}")).resolve()
			values := append(parameter.get("enum").texts(), parameter.get("schema", "enum").texts()...)
			for i := range values {
				values[i] = regexp.QuoteMeta(values[i])
			}
			return "(?:" + cmp.Or(strings.Join(values, "|"), ".+") + ")"
		})
		if i == 0 || address != "" {
			compiled, _ := regexp.Compile("^" + pattern + "$") // One that is too long is matched by its address alone.
			topics = append(topics, topic{address, compiled})
		}
	}
	return topics
}

func (t topic) matches(name string) bool {
	return t.address == name || t.pattern != nil && t.pattern.MatchString(name)
}

// layers are a message and its traits, each before those that it overrides.
type layers []node

func (r *eventReader) layersOf(m node) (layers, error) {
	m, err := members(m)
	if err != nil {
		return nil, err
	}
	var traits layers
	for _, trait := range slices.Backward(m.get("traits").list()) {
		if trait, err = members(trait); err != nil {
			return nil, err
		}
		traits = append(traits, trait)
	}
	if r.version2 {
		return append(traits, m), nil
	}
	return append(layers{m}, traits...), nil
}

func (all layers) get(key string) node {
	for _, layer := range all {
		if layer.get(key).exists() {
			return layer.get(key)
		}
	}
	return all[0].get(key)
}

// termsOf returns a term for each type that a message may have.
func (r *eventReader) termsOf(t term, ref listedMessage) []term {
	m, err := r.layersOf(ref.node)
	if err != nil {
		t.payload = &shape{unreadable: err.Error()}
		return []term{t}
	}
	t.contentType = cmp.Or(m.get("contentType").text(), r.root.get("defaultContentType").text())
	t.orderingKey = m.get("x-ordering-key").text()
	t.headers = &shape{}
	for _, layer := range m {
		if layer.get("headers").exists() {
			t.headers.allOf = append(t.headers.allOf, r.shapes.shapeOf(layer.get("headers")))
		}
	}
	t.payload = &shape{unreadable: fmt.Sprintf("the message at %s has no payload", ref)}
	if payload := m.get("payload"); payload.exists() {
		t.payload = r.shapes.inFormat(m.get("schemaFormat").text(), payload)
	}

	t.types = labelsOf(ref, m)
	if t.byMillrace {
		t.types = append(t.types, m.get("x-other-names").texts()...)
		if own := m.get("x-struct"); own.exists() {
			t.ownStruct = r.shapes.shapeOf(own)
		}
		t.identified, t.exactType = true, matchesExactly(t.format)
		return []term{t}
	}
	return byTypeOnTheWire(t)
}

// labelsOf returns what the document calls a message: its name, or else the keys under which it stands.
func labelsOf(ref listedMessage, m layers) (labels []string) {
	if name := cmp.Or(m.get("name").text(), m.get("messageId").text()); name != "" {
		return []string{name}
	}
	if ref.keyed {
		labels = []string{ref.lastKey()}
	}
	for n := ref.node; n.get("$ref").exists(); {
		n, _ = n.follow() // It has been followed before.
		if n.pointer != "" {
			labels = append(labels, n.lastKey())
		}
	}
	return labels
}

// typeHeaders are where the formats look for an event's type.
var typeHeaders = []string{"ce_type", "ce-type", "cloudEvents_type", "cloudEvents:type", "name", "__TypeId__", "eventType", "type"}

// byTypeOnTheWire finds out how another tool's message would be recognised. Its label counts only if its schemas
// give no type, since a label does not travel with it. A payload with several types gives a term for each.
func byTypeOnTheWire(t term) (terms []term) {
	var inHeaders []string
	for _, headers := range variantsOfKind(t.headers, objectKind) {
		for _, name := range typeHeaders {
			inHeaders = append(inHeaders, listedTexts(headers, name)...)
		}
	}
	inPayload := func(name string) bool { return hasField(t.payload, name) }
	switch {
	case t.format != "":
	case inPayload("specversion"):
		t.format = "cloudevents"
	case hasField(t.headers, "ce_specversion") || hasField(t.headers, "ce_type"):
		t.format = "cloudevents-binary"
	case inPayload("messageType") && inPayload("message"):
		t.format = "masstransit"
	}
	t.identified = t.format != "" || inPayload("eventId") && (inPayload("type") || inHeaders != nil)
	if inHeaders != nil {
		t.types, t.exactType = sortedSet(inHeaders), matchesExactly(t.format)
	}

	// A variant whose type is not listed may have any, so it belongs to each.
	byType, untyped := map[string][]*shape{}, []*shape(nil)
	var types []string
	for _, v := range variants(t.payload) {
		listed := listedTexts(v, "type")
		for _, name := range listed {
			byType[name] = append(byType[name], v.shape())
		}
		if listed == nil {
			untyped = append(untyped, v.shape())
		}
		types = append(types, listed...)
	}
	if types == nil || t.format == "cloudevents-binary" {
		return []term{t}
	}
	for _, name := range sortedSet(types) {
		one := t
		one.types, one.exactType = append([]string{name}, inHeaders...), matchesExactly(t.format) || t.format == "" && inHeaders == nil
		if t.direction == send {
			one.payload = &shape{anyOf: slices.Concat(byType[name], untyped)}
		}
		terms = append(terms, one)
	}
	return terms
}

// listedTexts returns the texts that an object's field may hold, or nil if its schema does not list them.
func listedTexts(object variant, name string) (texts []string) {
	if object.kind != objectKind {
		return nil
	}
	field, _ := object.field(name)
	for _, v := range variantsOfKind(field, stringKind) {
		if v.value == nil {
			return nil
		}
		texts = append(texts, (*v.value).(string))
	}
	return texts
}
