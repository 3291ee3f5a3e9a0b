package console

import (
	"context"
	"fmt"
	"html/template"
	"net/http"
	"regexp"
	"slices"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/contain"
)

var pageName = regexp.MustCompile(`^[\w-]+$`)

// pagesOf lists the modules' pages, or says what is wrong with one.
func pagesOf(modules []handlers.Module) (pages []handlers.Page, err error) {
	for _, m := range modules {
		for _, p := range m.Pages {
			switch {
			case !pageName.MatchString(p.Path):
				return nil, fmt.Errorf("module %s: the page %q needs a Path of letters, digits, dashes and underscores, like refunds", m.Name, p.Path)
			case p.Title == "" || p.Render == nil:
				return nil, fmt.Errorf("module %s: the page %q needs a Title and a Render function", m.Name, p.Path)
			case slices.ContainsFunc(pages, func(other handlers.Page) bool { return other.Path == p.Path }):
				return nil, fmt.Errorf("module %s: the page %q is registered twice; give each a Path of its own", m.Name, p.Path)
			}
			pages = append(pages, p)
		}
	}
	return pages, nil
}

// modulePage gives the module's code a handler's time, and outlives its panic.
func (c *Console) modulePage(p handlers.Page) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		if r.Method == http.MethodPost { // as for any button
			ctx = context.WithoutCancel(ctx)
		}
		ctx, cancel := context.WithTimeout(ctx, c.svc.Config.HandlerTimeout)
		defer cancel()
		content, err := contain.Call(ctx, func() (template.HTML, error) { return p.Render(r.WithContext(ctx), c.svc.Config.DB) })
		if err != nil {
			c.fail(w, r, err)
			return
		}
		show(c, w, r, http.StatusOK, "module", struct {
			Title   string
			Content template.HTML
		}{p.Title, content})
	}
}
