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
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// Page is a browser's tab.
type Page struct {
	t   *testing.T
	ctx context.Context
}

// Open starts the browser named in TEST_BROWSER, or else chromium, and visits url.
func Open(t *testing.T, url string) Page {
	t.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv("TEST_BROWSER"), "chromium"))
	if err != nil {
		const advice = "apt install chromium, or set TEST_BROWSER to Chrome's path"
		testenv.Need(t, fmt.Errorf("a browser is %w (%s)", embedded.ErrNotInstalled, advice))
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("disable-component-update", true),
		chromedp.WSURLReadTimeout(testenv.Patience))
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate(url)))
	return Page{t, ctx}
}

// Visit goes to another address.
func (p Page) Visit(url string) {
	p.t.Helper()
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.Navigate(url)))
}

// Focus waits until an element can take the keyboard's focus, and gives it that.
func (p Page) Focus(selector string) {
	p.t.Helper()
	p.Await(fmt.Sprintf(`document.readyState === "complete" &&
		(document.querySelector(%[1]q).focus(), document.activeElement.matches(%[1]q))`, selector))
}

// Enter focuses an element, types text, and presses Enter.
func (p Page) Enter(selector, text string) {
	p.t.Helper()
	p.Focus(selector)
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.KeyEvent(text+kb.Enter)))
}

// Press presses keys, one after another.
func (p Page) Press(keys string) {
	p.t.Helper()
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.KeyEvent(keys)))
}

// Click clicks where an element is. After each gap it clicks there again, whatever has come under the pointer.
func (p Page) Click(selector string, gaps ...time.Duration) {
	p.t.Helper()
	p.Focus(selector)
	at, err := chromedp.Run(p.ctx, chromedp.Evaluate[[2]float64](
		`(box => [box.x + box.width / 2, box.y + box.height / 2])(document.activeElement.getClientRects()[0])`))
	require.NoError(p.t, err)
	for _, gap := range append([]time.Duration{0}, gaps...) {
		time.Sleep(gap) // This is a person's pace.
		require.NoError(p.t, chromedp.Do(p.ctx, chromedp.MouseClickXY(at[0], at[1])))
	}
}

// Reload does what the browser's button does, and sends a form again if the page is the answer to one.
func (p Page) Reload() {
	p.t.Helper()
	p.Await(`document.readyState === "complete"`)
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.Reload()))
}

// Resize gives the window another size.
func (p Page) Resize(width, height int64) {
	p.t.Helper()
	require.NoError(p.t, chromedp.Do(p.ctx, chromedp.EmulateViewport(width, height)))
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

// Look checks that the page fits a phone and a small desktop, and that the given elements are in view without
// scrolling. If TEST_SCREENSHOTS names a folder, it saves a light and a dark picture of each there.
func (p Page) Look(name string, inView ...string) {
	p.t.Helper()
	for _, width := range []int64{390, 1280} {
		p.Resize(width, 720)
		p.Await(`(scrollTo(0, 0), document.documentElement.scrollWidth <= innerWidth)`)
		for _, selector := range inView {
			p.Await(fmt.Sprintf(`document.querySelector(%q).getBoundingClientRect().bottom <= innerHeight`, selector))
		}
		if dir := os.Getenv("TEST_SCREENSHOTS"); dir != "" {
			p.save(filepath.Join(dir, fmt.Sprint(name, "-", width, "-dark.png")), "dark")
			p.save(filepath.Join(dir, fmt.Sprint(name, "-", width, "-light.png")), "light")
		}
	}
}

func (p Page) save(file, scheme string) {
	_, err := chromedp.Call(p.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(p.t, err)
	picture, err := chromedp.Run(p.ctx, chromedp.FullScreenshot(100))
	require.NoError(p.t, cmp.Or(err, os.WriteFile(file, picture, 0o600)))
}
