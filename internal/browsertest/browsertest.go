// Package browsertest drives headless Chromium, for the tests of the pages.
package browsertest

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/embedded"
	"example.com/millrace/app/embedded/testenv"
)

// Page is a browser's tab. It is worked by keyboard only.
type Page struct {
	t   *testing.T
	ctx context.Context
}

// Open starts the browser named in TEST_BROWSER, or else chromium, and visits url.
func Open(t *testing.T, url string) Page {
	t.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv("TEST_BROWSER"), "chromium"))
	if err != nil {
		testenv.Need(t, fmt.Errorf("a browser is %w (apt install chromium, or set TEST_BROWSER to Chrome's path)", embedded.ErrNotInstalled))
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("disable-component-update", true), chromedp.WSURLReadTimeout(testenv.Patience))
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate(url)))
	return Page{t, ctx}
}

// Enter focuses an element, types text, and presses Enter.
func (p Page) Enter(selector, text string) {
	p.t.Helper()
	p.Await(fmt.Sprintf(`document.readyState === "complete" && (document.querySelector(%[1]q).focus(), document.activeElement.matches(%[1]q))`, selector))
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.KeyEvent(text+kb.Enter)))
}

// AwaitText waits until an element's text contains want.
func (p Page) AwaitText(selector, want string) {
	p.t.Helper()
	p.Await(fmt.Sprintf(`document.querySelector(%q).textContent.includes(%q)`, selector, want))
}

// Await waits until a JavaScript expression is true, across navigations.
func (p Page) Await(expression string) {
	p.t.Helper()
	testenv.Await(p.t, func() error {
		if holds, err := chromedp.Run(p.ctx, chromedp.Evaluate[bool](expression)); !holds {
			return cmp.Or(err, fmt.Errorf("not true: %s", expression))
		}
		return nil
	})
}

// Look checks that the page fits a dark phone and a light desktop. It saves a
// picture of each in the folder TEST_SCREENSHOTS, if that is set.
func (p Page) Look(name string) {
	p.t.Helper()
	for _, screen := range []struct {
		suffix, scheme string
		width          int64
	}{{"-phone", "dark", 375}, {"", "light", 1200}} {
		_, err := chromedp.Call(p.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: screen.scheme}},
		})
		require.NoError(p.t, cmp.Or(err, chromedp.Do(p.ctx, chromedp.EmulateViewport(screen.width, 700))))
		p.Await(`document.documentElement.scrollWidth <= innerWidth`)
		if dir := os.Getenv("TEST_SCREENSHOTS"); dir != "" {
			picture, err := chromedp.Run(p.ctx, chromedp.FullScreenshot(100))
			require.NoError(p.t, cmp.Or(err, os.WriteFile(filepath.Join(dir, name+screen.suffix+".png"), picture, 0o600)))
		}
	}
}
