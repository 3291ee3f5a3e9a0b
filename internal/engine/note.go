package engine

import (
	"cmp"
	"slices"

	"example.com/millrace/pubsub/event"
)

// Note tells of a message that was ignored, or whose try failed.
type Note struct {
	Consumer string
	Outcome  Outcome
	Detail   string   // the type that was ignored, or the error
	Names    []string // what an operator may look the message up by
}

func (p *Pipeline) note(d *Delivery, outcome Outcome, detail string) {
	if p.rt.Note != nil {
		p.rt.Note(Note{p.consumer.Name, outcome, detail, d.names()})
	}
}

// names returns those of the message's ids and keys that are known. It runs none of the owner's code.
func (d *Delivery) names() []string {
	names := []string{d.decoded.ID, d.ownID(), d.businessKey, cmp.Or(d.decoded.Key, d.msg.Metadata[event.Key]), d.waitKey}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}
