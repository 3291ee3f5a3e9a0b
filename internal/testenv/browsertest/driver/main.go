// Driver runs the browser whose path it is given. It answers each JSON command on its standard input, until that ends.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
)

// patience is how long the browser may take to start, or over one command.
const patience = 2 * time.Minute

type command struct {
	Do, Text string
	X, Y     float64
}

type answer struct {
	Value any    `json:",omitempty"`
	Error string `json:",omitempty"`
}

func main() {
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(os.Args[1]),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("disable-component-update", true),
		chromedp.WSURLReadTimeout(patience))
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	defer stop()
	ctx, closeTab := chromedp.NewContext(ctx)
	defer closeTab()

	commands, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for c := (command{}); commands.Decode(&c) == nil; {
		hung := time.AfterFunc(patience, closeTab)
		value, err := c.run(ctx)
		hung.Stop()
		a := answer{Value: value}
		if err != nil {
			a = answer{Error: err.Error()}
		}
		if answers.Encode(a) != nil {
			return
		}
	}
}

func (c command) run(ctx context.Context) (value any, err error) {
	switch c.Do {
	case "visit":
		return nil, chromedp.Do(ctx, chromedp.Navigate(c.Text))
	case "reload":
		return nil, chromedp.Do(ctx, chromedp.Reload())
	case "press":
		return nil, chromedp.Do(ctx, chromedp.KeyEvent(c.Text))
	case "click":
		return nil, chromedp.Do(ctx, chromedp.MouseClickXY(c.X, c.Y))
	case "resize":
		return nil, chromedp.Do(ctx, chromedp.EmulateViewport(int64(c.X), int64(c.Y)))
	case "evaluate":
		return chromedp.Run(ctx, chromedp.Evaluate[any](c.Text))
	case "screenshot": // The text is light or dark.
		if _, err := chromedp.Call(ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: c.Text}},
		}); err != nil {
			return nil, err
		}
		return chromedp.Run(ctx, chromedp.FullScreenshot(100))
	}
	return nil, fmt.Errorf("there is no command %q", c.Do)
}
