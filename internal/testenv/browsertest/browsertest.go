// Package browsertest drives headless Chromium, for the tests of the pages.
// The library that speaks to the browser is in the program in driver/, a module of its own, so that no service requires it.
package browsertest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// Keys, for [Page.Press]. The arrows are as the driver's library spells them.
const (
	Enter     = "\r"
	ArrowDown = "\u0301"
	ArrowUp   = "\u0304"
)

// Page is a browser's tab.
type Page struct {
	t        *testing.T
	commands *json.Encoder
	answers  *json.Decoder
}

// Open starts the browser named in TEST_BROWSER, or else chromium, and visits url.
func Open(t *testing.T, url string) Page {
	t.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv("TEST_BROWSER"), "chromium"))
	if err != nil {
		const advice = "apt install chromium, or set TEST_BROWSER to Chrome's path"
		testenv.Need(t, fmt.Errorf("a browser is %w (%s)", embedded.ErrNotInstalled, advice))
	}
	_, thisFile, _, _ := runtime.Caller(0)
	driver := exec.Command("go", "run", "-C", filepath.Join(filepath.Dir(thisFile), "driver"), ".", path)
	driver.Stderr = t.Output()
	commands, err := driver.StdinPipe()
	require.NoError(t, err)
	answers, err := driver.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, driver.Start())
	t.Cleanup(func() { assert.NoError(t, errors.Join(commands.Close(), driver.Wait())) })

	p := Page{t, json.NewEncoder(commands), json.NewDecoder(answers)}
	p.Visit(url)
	return p
}

// command is one step for the driver, which says what each does.
type command struct {
	Do, Text string
	X, Y     float64
}

// try runs a command, and reads its value into result unless that is nil.
func (p Page) try(c command, result any) error {
	p.t.Helper()
	answer := struct {
		Value any
		Error string
	}{Value: result}
	require.NoError(p.t, p.commands.Encode(c))
	require.NoError(p.t, p.answers.Decode(&answer))
	if answer.Error != "" {
		return errors.New(answer.Error)
	}
	return nil
}

func (p Page) do(c command) {
	p.t.Helper()
	require.NoError(p.t, p.try(c, nil))
}

// Visit goes to another address.
func (p Page) Visit(url string) {
	p.t.Helper()
	p.do(command{Do: "visit", Text: url})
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
	p.Press(text + Enter)
}

// Press presses keys, one after another.
func (p Page) Press(keys string) {
	p.t.Helper()
	p.do(command{Do: "press", Text: keys})
}

// Click clicks where an element is. After each gap it clicks there again, whatever has come under the pointer.
func (p Page) Click(selector string, gaps ...time.Duration) {
	p.t.Helper()
	p.Focus(selector)
	const middle = `(box => [box.x + box.width / 2, box.y + box.height / 2])(document.activeElement.getClientRects()[0])`
	var at [2]float64
	require.NoError(p.t, p.try(command{Do: "evaluate", Text: middle}, &at))
	for _, gap := range append([]time.Duration{0}, gaps...) {
		time.Sleep(gap) // This is a person's pace.
		p.do(command{Do: "click", X: at[0], Y: at[1]})
	}
}

// Reload does what the browser's button does, and sends a form again if the page is the answer to one.
func (p Page) Reload() {
	p.t.Helper()
	p.Await(`document.readyState === "complete"`)
	p.do(command{Do: "reload"})
}

// Resize gives the window another size.
func (p Page) Resize(width, height int64) {
	p.t.Helper()
	p.do(command{Do: "resize", X: float64(width), Y: float64(height)})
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
		var holds any
		if err := p.try(command{Do: "evaluate", Text: expression}, &holds); holds != true {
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
	var picture []byte
	require.NoError(p.t, p.try(command{Do: "screenshot", Text: scheme}, &picture))
	require.NoError(p.t, os.WriteFile(file, picture, 0o600))
}
