package awssim

import (
	"encoding/json"
	"html"
	"net/http"
)

type response struct {
	status      int
	contentType string
	body        []byte
}

func jsonResponse(status int, contentType string, v any) response {
	body, err := json.Marshal(v)
	if err != nil {
		return response{http.StatusInternalServerError, "text/plain", []byte(err.Error())}
	}
	return response{status, contentType, body}
}

// xmlWriter appends XML. encoding/xml's reflection would take CPU from the
// program that a benchmark is measuring.
type xmlWriter struct{ buf []byte }

func (x *xmlWriter) raw(parts ...string) {
	for _, part := range parts {
		x.buf = append(x.buf, part...)
	}
}

func (x *xmlWriter) text(name, value string) {
	x.raw("<", name, ">", html.EscapeString(value), "</", name, ">")
}

func (x *xmlWriter) element(name string, children func()) {
	x.raw("<", name, ">")
	children()
	x.raw("</", name, ">")
}

func (x *xmlWriter) response(status int) response {
	return response{status, "text/xml;charset=UTF-8", x.buf}
}
