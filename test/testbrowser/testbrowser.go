// Package testbrowser uses a page in headless Chromium, as a person would.
package testbrowser

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/internal/testutil/testenv"
)

// Variable may name the browser, which is otherwise chromium on the PATH.
const Variable = "COUCHFLOW_TEST_CHROMIUM"

// A Browser has one tab. An exception or a breach of the content security policy there fails the test.
type Browser struct {
	t   *testing.T
	ctx context.Context
}

// New starts a browser. If none is installed, it skips the test, or fails it in CI.
func New(t *testing.T) *Browser {
	t.Helper()
	program, err := exec.LookPath(cmp.Or(os.Getenv(Variable), "chromium"))
	if err != nil && os.Getenv("CI") != "true" {
		t.Skipf("needs Chromium: install it, or set %s", Variable)
	}
	require.NoError(t, err)
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("hide-scrollbars", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	if os.Geteuid() == 0 { // Chromium does not start as root with its sandbox.
		options = append(options, chromedp.NoSandbox)
	}
	allocator, release := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(allocator)
	b := &Browser{t, ctx}
	var listening sync.WaitGroup
	t.Cleanup(func() {
		if t.Failed() {
			text, _ := chromedp.Run(ctx, chromedp.Evaluate[string]("document.body.innerText"))
			t.Log("the page said:\n" + text)
		}
		closeTab()
		release()
		listening.Wait()
	})
	b.Resize(1280, 800)
	messages := chromedp.Console(ctx)
	listening.Go(func() {
		for message, err := range messages {
			if err == nil && (message.IsException() || message.Type == chromedp.ConsoleError && message.Source != "network") {
				t.Errorf("in the page, at %s:%d: %s", message.URL, message.Line, message.Text)
			}
		}
	})
	return b
}

func (b *Browser) do(action chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, action))
}

// Open loads an address.
func (b *Browser) Open(address string) { b.do(chromedp.Navigate(address)) }

// Resize sets the size of the window.
func (b *Browser) Resize(width, height int64) { b.do(chromedp.EmulateViewport(width, height)) }

// Type presses keys.
func (b *Browser) Type(keys string) { b.do(chromedp.KeyEvent(keys)) }

// Eval returns the value of a script, in which each %s is one of the texts as a literal.
func Eval[T any](b *Browser, script string, texts ...string) T {
	b.t.Helper()
	literals := make([]any, len(texts))
	for i, text := range texts {
		literals[i], _ = json.Marshal(text) // Strings always encode.
	}
	if len(texts) > 0 {
		script = fmt.Sprintf(script, literals...)
	}
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](script))
	require.NoError(b.t, err, script)
	return value
}

// Until waits for a script, given as for Eval, to be true.
func (b *Browser) Until(script string, texts ...string) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprint(script, texts), func() bool { return Eval[bool](b, "Boolean("+script+")", texts...) })
}

// See waits until the page shows a text, however its words are laid out.
func (b *Browser) See(text string) {
	b.t.Helper()
	b.Until(`document.body?.innerText.replace(/\s+/g, " ").includes(%s)`, text)
}

// Click waits for a button, link or label with a name, and clicks it with the mouse. If the page
// moves between the aim and the click, the click does nothing, and Click aims again.
func (b *Browser) Click(name string) {
	b.t.Helper()
	testenv.Eventually(b.t, "the page has "+name+" to click", func() bool {
		at := Eval[[]float64](b, `(() => {
			const found = [...(document.querySelector("dialog[open]") ?? document).querySelectorAll("button, a, summary, label")]
				.find(e => (e.ariaLabel ?? e.innerText.trim()) === %s && e.checkVisibility() && !e.ariaBusy);
			if (!found) return [];
			found.scrollIntoView({block: "center"});
			const box = found.getBoundingClientRect(), at = [box.x + Math.min(box.width / 2, 20), box.y + box.height / 2];
			if (!found.contains(document.elementFromPoint(...at))) return [];
			window.hasMissedClick = false;
			addEventListener("click", event => {
				if (found.contains(event.target)) return;
				window.hasMissedClick = true;
				event.preventDefault();
				event.stopPropagation();
			}, {capture: true, once: true});
			return at;
		})()`, name)
		if len(at) != 2 {
			return false
		}
		b.do(chromedp.MouseClickXY(at[0], at[1]))
		return !Eval[bool](b, "Boolean(window.hasMissedClick)")
	})
}

const control = `[...document.querySelectorAll("[name], [aria-label]")].find(e => (e.name || e.ariaLabel) === %s && e.checkVisibility())`

// Fill waits for a visible control with a name, and types over its text, or chooses that value.
func (b *Browser) Fill(name, text string) {
	b.t.Helper()
	b.Until(control, name)
	isTyped := Eval[bool](b, `((e, text) => {
		e.focus();
		if (e.select) return e.select(), true;
		e.value = text;
		if (e.value !== text) throw new Error("no such choice");
		for (const type of ["input", "change"]) e.dispatchEvent(new Event(type, {bubbles: true}));
		return false;
	})(`+control+`, %s)`, name, text)
	if isTyped {
		b.Type("\b" + text)
	}
}

// Value returns the value of the visible control with the given name.
func (b *Browser) Value(name string) string {
	b.t.Helper()
	b.Until(control, name)
	return Eval[string](b, control+".value", name)
}

// Screenshot returns the whole page as a PNG.
func (b *Browser) Screenshot() []byte {
	image, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
	require.NoError(b.t, err)
	return image
}
