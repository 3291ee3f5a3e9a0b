package console

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
)

// The drawing has the modules on its left, and the topics on its right. These are in its own units.
const (
	moduleWidth = 400
	topicLeft   = 560
	flowWidth   = 780
	titleHeight = 32
	boxHeight   = 46
	gap         = 14
)

// drawing is the flow: routes and consumers within their modules, topics, and the arrows between them.
type drawing struct {
	Width, Height int
	Modules       []frame
	Boxes         []box
	Arrows        []arrow
	Unknown       string // why there are no figures
}

type frame struct {
	Name             string
	Y, Width, Height int
}

// box is a route, a consumer or a topic.
type box struct {
	Kind, Name, Detail, Link string
	X, Y, Width              int
	Trouble                  bool
}

type arrow struct{ Kind, Path, Title string }

// link is an arrow between a topic and a height on the modules' edge.
type link struct {
	topic, title string
	y            int
	sends        bool
}

func (c *Console) flow(w http.ResponseWriter, r *http.Request) {
	status, err := c.op.Status(r.Context())
	var pending map[string]int64
	if err == nil {
		pending, err = operate.Promptly(r.Context(), func(ctx context.Context) (map[string]int64, error) { return c.op.TimersByTopic(ctx) })
	}
	d, code := drawing{Width: flowWidth}, http.StatusOK
	if err != nil {
		d.Unknown, code = c.svc.Explain(err).Error(), http.StatusServiceUnavailable
	}
	var links []link
	for _, m := range c.svc.Config.Modules {
		links = append(links, d.addModule(m, status)...)
	}
	d.addTopics(links, status, pending)
	show(c, w, r, code, "flow", d)
}

func (d *drawing) addModule(m handlers.Module, status operator.Status) (links []link) {
	if len(m.Routes)+len(m.Consumers) == 0 {
		return nil
	}
	top := d.Height
	for _, e := range m.Emits {
		links = append(links, link{e.Topic, m.Name + " sends " + e.Type + " to " + e.Topic, top + titleHeight/2, true})
	}
	d.Height += titleHeight
	add := func(b box) {
		b.X, b.Y, b.Width = 8, d.Height, moduleWidth-16
		d.Boxes = append(d.Boxes, b)
		d.Height += boxHeight + 6
	}
	for _, route := range m.Routes {
		b := box{Kind: "route", Name: route.Method + " " + route.Path, Detail: "route"}
		if route.Endpoint.Verify != nil {
			b.Detail = "webhook"
		}
		add(b)
	}
	for _, c := range m.Consumers {
		if c.Schedule == nil {
			links = append(links, link{c.Topic, c.Name + " reads " + typesOf(c) + " from " + c.Topic, d.Height + boxHeight/2, false})
		}
		add(d.consumerBox(c, status))
	}
	d.Modules = append(d.Modules, frame{m.Name, top, moduleWidth, d.Height - top + 2})
	d.Height += gap
	return links
}

func typesOf(c handlers.Consumer) string {
	var types []string
	for _, h := range c.Handlers {
		types = append(types, h.Types...)
	}
	return strings.Join(types, ", ")
}

func (d *drawing) consumerBox(c handlers.Consumer, status operator.Status) box {
	b := box{Kind: "consumer", Name: c.Name, Link: "/"}
	i := slices.IndexFunc(status.Consumers, func(s operator.ConsumerStatus) bool { return s.Name == c.Name })
	if c.Schedule != nil {
		b.Name += " at " + c.Schedule.Line.String()
	}
	if d.Unknown != "" || i < 0 {
		b.Detail = "its figures are not known"
		return b
	}
	s := status.Consumers[i]
	facts := []string{fmt.Sprintf("%.1f a second", s.PerSecond)}
	if s.DeadLetters > 0 {
		facts = append(facts, fmt.Sprint(s.DeadLetters, " parked"))
		b.Link = "/dead-letters?consumer=" + url.QueryEscape(c.Name)
	}
	if s.Problem != "" {
		facts = append(facts, s.Problem)
	} else {
		facts = append(facts, s.Left()+" left to do")
	}
	b.Detail, b.Trouble = strings.Join(facts, ", "), s.Problem != "" || s.DeadLetters > 0
	return b
}

// addTopics puts each topic about level with what it is linked to, so that few arrows cross.
func (d *drawing) addTopics(links []link, status operator.Status, pendingTimers map[string]int64) {
	var topics []string
	sum, count := map[string]int{}, map[string]int{}
	for _, l := range links {
		if count[l.topic] == 0 {
			topics = append(topics, l.topic)
		}
		sum[l.topic] += l.y
		count[l.topic]++
	}
	level := func(topic string) int { return sum[topic]/count[topic] - boxHeight/2 }
	slices.SortStableFunc(topics, func(a, b string) int { return level(a) - level(b) })

	free := 0
	for _, topic := range topics {
		b := box{Kind: "topic", Name: topic, Detail: "topic", X: topicLeft, Y: max(level(topic), free), Width: flowWidth - topicLeft - 2}
		if n := pendingTimers[topic]; n > 0 {
			b.Detail, b.Link = fmt.Sprint("timers set for it: ", n), "/waiting#timers"
		}
		for _, t := range status.Outbox {
			if t.Topic == topic && t.IsStuck() {
				b.Detail, b.Trouble, b.Link = fmt.Sprint(t.Rows, " stuck in the outbox"), true, "/"
			}
		}
		d.Boxes = append(d.Boxes, b)
		free = b.Y + boxHeight + gap
		for _, l := range links {
			if l.topic == topic {
				d.Arrows = append(d.Arrows, l.arrow(b.Y))
			}
		}
	}
	d.Height = max(d.Height, free)
}

// arrow enters a topic above its middle, and leaves it below.
func (l link) arrow(topicY int) arrow {
	const curve = "M%d %dC%[5]d %[2]d %[5]d %[4]d %[3]d %[4]d"
	middle := (moduleWidth + topicLeft) / 2
	if l.sends {
		return arrow{"sends", fmt.Sprintf(curve, moduleWidth, l.y, topicLeft, topicY+boxHeight/3, middle), l.title}
	}
	return arrow{"reads", fmt.Sprintf(curve, topicLeft, topicY+2*boxHeight/3, moduleWidth-8, l.y, middle), l.title}
}
