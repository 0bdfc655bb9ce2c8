// The server and the client of broker.sh.
package main

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand"
	"net"
	"net/http"
	"os"
	"sort"
	"strconv"
	"strings"
	"time"
)

const requests, events, megabytes = 2000, 200, 500

var login = "Bearer " + os.Getenv("STRIPE_KEY")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// serve answers only requests that hold the real key.
func serve(certificate, key string) {
	// Base64 is the hardest text to search for a key.
	noise := make([]byte, 750_000)
	rand.Read(noise)
	megabyte := []byte(base64.StdEncoding.EncodeToString(noise))
	answer := func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != login:
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/download":
			for i := 0; i < megabytes; i++ {
				w.Write(megabyte)
			}
		case r.URL.Path == "/events":
			for i := 0; i < events; i++ {
				time.Sleep(5 * time.Millisecond)
				fmt.Fprintf(w, "data: %d\n\n", time.Now().UnixNano())
				w.(http.Flusher).Flush()
			}
		default:
			fmt.Fprint(w, `{"id":"ch_1"}`)
		}
	}
	listener := must(net.Listen("tcp", "192.0.2.10:443"))
	fmt.Println("ready")
	panic(http.ServeTLS(listener, http.HandlerFunc(answer), certificate, key))
}

func report(what string, times []time.Duration) {
	sort.Slice(times, func(a, b int) bool { return times[a] < times[b] })
	fmt.Printf("%s, median (ms)\t%.3f\n", what, times[len(times)/2].Seconds()*1000)
	fmt.Printf("%s, 99%% (ms)\t%.3f\n", what, times[len(times)*99/100].Seconds()*1000)
}

func measure(protocol string) {
	transport := &http.Transport{TLSClientConfig: &tls.Config{}, ForceAttemptHTTP2: protocol == "HTTP/2.0"}
	get := func(path string) io.Reader {
		request := must(http.NewRequest("GET", "https://api.stripe.com"+path, nil))
		request.Header.Set("Authorization", login)
		response := must(transport.RoundTrip(request))
		if response.StatusCode != http.StatusOK || response.Proto != protocol {
			panic(response.Proto + " " + response.Status)
		}
		return response.Body
	}
	var times []time.Duration
	for i := 0; i <= requests; i++ {
		start := time.Now()
		must(io.Copy(io.Discard, get("/")))
		times = append(times, time.Since(start))
	}
	// The first request has also made the connection.
	report("request", times[1:])

	times = nil
	for lines := bufio.NewScanner(get("/events")); lines.Scan(); {
		if sent := strings.TrimPrefix(lines.Text(), "data: "); sent != "" {
			times = append(times, time.Since(time.Unix(0, must(strconv.ParseInt(sent, 10, 64)))))
		}
	}
	report("event", times)

	start := time.Now()
	length := must(io.Copy(io.Discard, get("/download")))
	fmt.Printf("download (MB/s)\t%.0f\n", float64(length)/1e6/time.Since(start).Seconds())
}

func main() {
	if os.Args[1] == "serve" {
		serve(os.Args[2], os.Args[3])
	}
	measure(os.Args[1])
}
