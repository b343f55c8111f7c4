#include "models/files/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <exception>

#include "core/text.h"

namespace strata::models {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;
constexpr size_t kMaxHeaders = 1000;

// A part of `url`, which may be relative to `base`. It is "" if either is not a valid address.
std::string url_part(const std::string& base, const std::string& url, CURLUPart part, unsigned flags) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (!base.empty() && curl_url_set(parsed.get(), CURLUPART_URL, base.c_str(), 0) != CURLUE_OK) return "";
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  char* text = nullptr;
  curl_url_get(parsed.get(), part, &text, flags);
  std::string copy = text ? text : "";
  curl_free(text);
  return copy;
}

// "https://host:443", or "" unless the address is a valid http or https one.
std::string origin_of(const std::string& url) {
  const auto part = [&](CURLUPart which) { return url_part("", url, which, CURLU_DEFAULT_PORT); };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

// The state of one request, for libcurl's callbacks. No exception may pass through them.
struct Transfer {
  CURL* handle = nullptr;
  const HttpClient::Receive* receive = nullptr;
  int64_t first = 0;
  int64_t received = 0;
  HttpResponse response;
  std::exception_ptr failure;

  int64_t status() const {
    long code = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }
};

size_t on_header(char* data, size_t /*one*/, size_t bytes, void* state) {
  auto& headers = static_cast<Transfer*>(state)->response.headers;
  const std::string_view line(data, bytes);
  if (line.starts_with("HTTP/")) headers.clear();  // a proxy's answer may come first
  const size_t colon = line.find(':');
  if (colon == std::string_view::npos) return bytes;
  std::string value(line.substr(colon + 1));
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  value.erase(0, value.find_first_not_of(" \t"));
  headers[to_lower(line.substr(0, colon))] = value;
  return headers.size() <= kMaxHeaders ? bytes : 0;
}

size_t on_body(char* data, size_t /*one*/, size_t bytes, void* state) {
  auto& transfer = *static_cast<Transfer*>(state);
  const int64_t status = transfer.status();
  if (status != 200 && status != 206) return 0;  // the text of an error or redirect is of no use
  try {
    (*transfer.receive)((status == 206 ? transfer.first : 0) + transfer.received, {data, bytes});
  } catch (...) {
    transfer.failure = std::current_exception();
    return 0;
  }
  transfer.received += static_cast<int64_t>(bytes);
  return bytes;
}

void apply_settings(CURL* handle, const HubSettings& settings) {
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "strata");
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, static_cast<long>(settings.stall_limit.count()));
  if (!settings.ca_bundle.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, settings.ca_bundle.c_str());
  if (!settings.ca_folder.empty()) curl_easy_setopt(handle, CURLOPT_CAPATH, settings.ca_folder.c_str());
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(const HubSettings& settings)
    : settings_(settings),
      endpoint_origin_(origin_of(settings.endpoint)),
      handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) throw Error("libcurl could not start.");
  if (endpoint_origin_.empty()) {
    throw InputError("HF_ENDPOINT is {}, which is not an http:// or https:// address.",
                     quote(settings.endpoint));
  }
  const auto is_visible = [](char letter) { return letter > ' ' && letter <= '~'; };
  if (!std::all_of(settings.token.begin(), settings.token.end(), is_visible)) {
    throw InputError("The Hugging Face token has a space or an unusual character in it. Check HF_TOKEN.");
  }
}

HttpResponse HttpClient::follow(std::string url, int64_t first, const Receive* receive,
                                const IsFinal& is_final) {
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    HttpResponse response = request(url, first, receive);
    if (response.redirect.empty() || (is_final && is_final(response))) return response;
    const std::string from = origin_of(url), to = origin_of(response.redirect);
    if (to.empty() || (from.starts_with("https") && !to.starts_with("https"))) {
      throw NetworkError("{} redirects to an address that is not secure HTTP", from);
    }
    url = response.redirect;
  }
  throw NetworkError("{} redirects more than {} times", endpoint_origin_, kMaxRedirects);
}

HttpResponse HttpClient::request(const std::string& url, int64_t first, const Receive* receive) {
  CURL* handle = handle_.get();
  Transfer transfer{.handle = handle, .receive = receive, .first = first};
  char cause[CURL_ERROR_SIZE] = "";
  apply_settings(handle, settings_);
  curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle, CURLOPT_NOBODY, receive ? 0L : 1L);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, cause);
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(handle, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  if (first > 0) curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-", first).c_str());
  if (!settings_.token.empty() && origin_of(url) == endpoint_origin_) {
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }

  const CURLcode code = curl_easy_perform(handle);
  const int64_t status = transfer.response.status = transfer.status();
  curl_off_t retry_after = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &retry_after);
  transfer.response.retry_after = std::chrono::seconds(retry_after);
  long sent_bytes = 0;
  curl_easy_getinfo(handle, CURLINFO_REQUEST_SIZE, &sent_bytes);
  has_connected_ |= sent_bytes > 0;
  curl_easy_reset(handle);  // forgets the token, and the pointers into this frame
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK && !(code == CURLE_WRITE_ERROR && status >= 300)) {
    throw NetworkError("{}", cause[0] != 0 ? cause : curl_easy_strerror(code));
  }
  const std::string location = transfer.response.header("location");
  if (status / 100 == 3 && !location.empty())
    transfer.response.redirect = url_part(url, location, CURLUPART_URL, 0);
  return transfer.response;
}

std::string percent_encode(std::string_view text) {
  char* encoded = curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size()));
  std::string result = encoded ? encoded : "";
  curl_free(encoded);
  return result;
}

}  // namespace strata::models
