package web

import (
	"embed"
	"net/http"
)

//go:embed style.css
var files embed.FS

// Stylesheet serves the console's stylesheet.
func Stylesheet(w http.ResponseWriter, r *http.Request) { http.ServeFileFS(w, r, files, "style.css") }
